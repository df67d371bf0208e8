import itertools
import sys
import threading
from types import SimpleNamespace

import pytest

from warmstart.batch.client import Result
from warmstart.batch.jobs import Job
from warmstart.batch.scheduler import Scheduler


def test_batch_ends_with_the_error_of_a_workers_thread():
    scheduler = Scheduler([SimpleNamespace(start=lambda: sys.exit("enough"))], print)
    with pytest.raises(SystemExit, match="enough"):
        scheduler.node_types()


@pytest.mark.parametrize("compiles", [False, True])
def test_others_wait_for_the_whole_first_job_only_if_it_compiles(compiles):
    submitted, second_began, overlapped = [], threading.Event(), []

    class Worker:
        def __init__(self, name):
            self.name, self.readings = name, itertools.count()

        start = close = lambda self: None
        node_types = dict

        def submit(self, prompt):
            submitted.append(self.name)
            if len(submitted) == 2:
                second_began.set()
            return len(submitted)

        def counters(self):
            steps = next(self.readings)
            return {"compiled_calls": steps, "traces": steps * compiles}

        def result(self, number):
            if number == 1:
                overlapped.append(second_began.wait(1.5 if compiles else 30))
            return Result(None)

    scheduler = Scheduler([Worker("a"), Worker("b")], print)
    workflow = SimpleNamespace(uses_warmstart=True, prompt=lambda *_: {})
    assert (
        len(list(scheduler.run(workflow, [Job(number, number, {}, "") for number in (1, 2)]))) == 2
    )
    assert overlapped == [not compiles]
