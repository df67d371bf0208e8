"""Makes the side jobs that repeat a job's calls: to time them both ways, or to resume compiling."""

from collections import Counter, defaultdict
from typing import Any

from warmstart.base.status import ModelReport

from ..comfyui.jobs import Stage, last_prompt
from ..comfyui.listener import Call, Effort, Job
from ..comfyui.prompts import Link
from .side_jobs import Impossible, SideJob
from .times import Calls, Kind, Pair, TimedJob, Times

#: A run's first call is no fair sample. So a node that makes fewer calls than this runs again.
_ENOUGH_CALLS = 4
_LONG = 5000  # milliseconds, of a node that is repeated only once


class Measurement:
    """Runs each node in which a job's models worked, in turn with and without Warmstart."""

    def __init__(self, times: Times, timed: TimedJob) -> None:
        self._times, self.timed = times, timed
        self.job, self._problem = SideJob(last_prompt(), timed.job.workflow), ""
        self._samples: defaultdict[tuple[Kind, bool], Calls] = defaultdict(Calls)

    def body(self) -> dict[str, Any]:
        last: Link | None = None
        for node, rounds in _rounds(self.timed).items():
            for without in (False, True) * rounds:
                last = self.job.repeat(self.timed.job.prompt or {}, node, last, without=without)
        assert last is not None  # a job is only kept for its calls
        return self.job.body(self.job.waypoint(last, None, self._finish))

    def add(self, job: Job, report: ModelReport, call: Call, milliseconds: float) -> None:
        if job.brief and call.effort is Effort.USUAL:
            key = self._times.kind_of(report, call), job.measuring
            self._samples[key].add(str(job.node), call, milliseconds)

    def _finish(self, _: object) -> None:
        pairs = {}
        for kind in self.timed.calls:
            ours, without = (self._samples[kind, side].pace for side in (False, True))
            if ours and without:
                pairs[kind] = Pair(ours, without, self.timed.job.id)
            else:
                self._problem = "a model was still being compiled or checked, or was loaded anew"
        self._times.adopt(pairs)

    @property
    def problem(self) -> str:
        """Why it has ended without all its figures."""
        outcome = self.job.outcome
        if outcome is not None and outcome.stage is Stage.CANCELLED:
            return "it was cancelled"
        return (outcome.error if outcome else "") or self._problem


def _rounds(timed: TimedJob) -> dict[str, int]:
    """By node, in the order in which they ran."""
    rounds: dict[str, int] = {}
    spent: Counter[str] = Counter()
    for calls in timed.calls.values():
        for node, count in calls.nodes.items():
            spent[node] += round(count * (calls.pace or 0))
            rounds[node] = max(rounds.get(node, 1), 1 if count >= _ENOUGH_CALLS else _ENOUGH_CALLS)
    return {node: min(n, 2) if spent[node] > _LONG else n for node, n in rounds.items()}


def resume_job(times: Times, models: list[int]) -> dict[str, Any]:
    """Only a run orders compiles, and ComfyUI would answer the same job from its cache."""
    ran = {model: timed for model in models if (timed := times.last_job_of(model=model))}
    if not ran:
        raise Impossible(
            "no compile was stopped" if not models else "its workflow has to run again"
        )
    nodes = {
        (timed, node): None
        for model, timed in ran.items()
        for kind, calls in list(timed.calls.items())
        if kind.model == model
        for node in calls.nodes
    }
    job, last = SideJob(last_prompt(), next(iter(ran.values())).job.workflow), None
    for timed, node in nodes:
        last = job.repeat(timed.job.prompt or {}, node, last, without=False)
    assert last is not None
    return job.body(job.waypoint(last, None))
