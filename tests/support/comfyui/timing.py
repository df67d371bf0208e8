"""The time of a step, from jobs that go through a server."""

_SHORT = 2  # steps


def step_times(sample, extra, repeats):
    """Milliseconds, from a long job less a short one, which takes out all that is not a step.

    `sample(steps)` runs a job, and the long one has `extra` more.
    """
    times = []
    for _ in range(repeats):
        short, long = (sample(steps).running for steps in (_SHORT, _SHORT + extra))
        times.append(round((long - short) / extra * 1000, 2))
    return times
