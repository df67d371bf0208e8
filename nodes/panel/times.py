"""Keeps how long the models' calls took in each job, and works out what Warmstart has saved.

A time without Warmstart is only ever set beside one with it from the same measurement. That pair
speaks for another job only if the job's own calls took about as long as the pair says.
"""

import itertools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from warmstart.base.status import ModelReport

from ..comfyui.listener import Call, Effort, Job

_KINDS, _JOBS = 16, 200  # that are kept, for a model and in all
_SAMPLES = 5  # as many as a measurement has
_DRIFT = 1.25  # by a larger factor, the machine or the work is not what was measured
_SLOWER = 0.95  # as in web/times.js


class Pair(NamedTuple):
    """The milliseconds of one call, measured side by side."""

    ours: float
    without: float
    job: str | None  # the user's job that was repeated for it


@dataclass(eq=False)
class Kind:
    """Calls of one model that are alike. A sampler's step is one call, or one for each prompt."""

    model: int
    device: str
    what: str
    id: int = field(default_factory=itertools.count(1).__next__)
    pair: Pair | None = None


class Calls:
    """Those of one kind in one job, in milliseconds."""

    def __init__(self) -> None:
        self.count, self.total, self.is_unready = 0, 0.0, False
        self.nodes: dict[str, int] = defaultdict(int)  # with the number of calls that each made
        self.spared = 0.0  # calls that were not made, since their steps were forecast
        self.saved: float | None = None  # by the last pair that spoke for them
        self._firsts: list[float] = []
        self._later: list[float] = []
        self._setups: list[float] = []

    def add(self, node: str, call: Call, milliseconds: float) -> None:
        self.count, self.total = self.count + 1, self.total + milliseconds
        self.nodes[node] += 1
        self.saved = None  # the panel may have looked halfway
        self.is_unready |= call.effort is Effort.UNREADY
        usual = self._firsts if call.is_first else self._later
        (self._setups if call.effort is Effort.SETTING_UP else usual).append(milliseconds)

    @property
    def pace(self) -> float | None:
        """Of the early calls, as a measurement has it. Later ones may be approximated."""
        steady = self._later or self._firsts[1:] or self._firsts
        return median(steady[:_SAMPLES]) if steady else None

    @property
    def got_ready(self) -> bool:
        return self.is_unready or bool(self._setups)

    def agree_with(self, pair: Pair | None) -> bool:
        if pair is None or (pace := self.pace) is None or self.is_unready:
            return False
        late = median(self._later[-_SAMPLES:] or [pace])
        return pair.ours / _DRIFT <= pace and max(pace, late) <= pair.ours * _DRIFT

    def settle(self, pair: Pair | None) -> None:
        """Getting ready can only be a loss. Loading weights, which also stock does, is none."""
        if pair is None:
            return
        pace = self.pace or 0.0
        loading = sum(max(first - pace, 0) for first in self._firsts)
        steady = self.count - len(self._setups)
        spent = self.total - sum(self._setups) - loading
        lost = sum(max(setup - pair.without, 0) for setup in self._setups)
        if self.agree_with(pair):
            self.saved = (steady + self.spared) * pace * pair.without / pair.ours - spent - lost
        elif self.saved is None and (self.is_unready or not pace):
            self.saved = min(steady * pair.without - spent, 0) - lost

    @property
    def known_saving(self) -> float:
        """Without a pair, that is the time by which setting up exceeded a usual call."""
        if self.saved is not None:
            return self.saved
        pace = self.pace
        return 0.0 if pace is None else -sum(max(setup - pace, 0) for setup in self._setups)

    def repeated(self, pair: Pair) -> tuple[float, float]:
        """With and without Warmstart, if they were made again at the pair's pace."""
        return self.count * pair.ours, (self.count + self.spared) * pair.without


@dataclass(eq=False)
class TimedJob:
    job: Job
    #: By sampler: how many calls were forecast, for each one that was made.
    forecasts: dict[str, float]
    calls: dict[Kind, Calls] = field(default_factory=lambda: defaultdict(Calls))
    seconds: float | None = None  # from its start to its end, once that is known

    @property
    def is_parallel(self) -> bool:
        """A sampler that has several GPUs makes calls at once, whose times do not add up."""
        used = {(node, kind.device) for kind, calls in self.calls.items() for node in calls.nodes}
        return len(used) > len({node for node, _ in used})

    def pair_for(self, kind: Kind) -> Pair | None:
        pair = kind.pair
        return (
            pair
            if pair and (pair.job == self.job.id or self.calls[kind].agree_with(pair))
            else None
        )

    def tally(self) -> "Tally":
        if self.is_parallel:
            return Tally(0.0, 1, 1)
        for kind, calls in self.calls.items():
            calls.spared = sum(n * self.forecasts.get(node, 0) for node, n in calls.nodes.items())
            calls.settle(kind.pair)
        saved = sum(calls.known_saving for calls in self.calls.values()) / 1000
        return Tally(saved, 1, int(any(calls.saved is None for calls in self.calls.values())))


class Tally(NamedTuple):
    seconds: float = 0.0  # that were saved, less those that were lost
    jobs: int = 0
    unmeasured: int = 0  # jobs, of which some or all is not counted


class Times:
    """Jobs write to it, and the panel reads it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._kinds: weakref.WeakKeyDictionary[ModelReport, dict[Hashable, Kind]]
        self._kinds = weakref.WeakKeyDictionary()
        self._jobs: deque[TimedJob] = deque()
        self._tallies: dict[TimedJob, Tally] = {}  # of all but the last, which may be running
        self._older = Tally()
        self._forecasts: tuple[str | None, dict[str, float]] = None, {}

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def kind_of(self, report: ModelReport, call: Call) -> Kind:
        with self._lock:
            kinds, key = self._kinds.setdefault(report, {}), (call.what, call.alike)
            kind = kinds.pop(key) if key in kinds else Kind(report.id, report.device, call.what)
            kinds[key] = kind
            if len(kinds) > _KINDS:
                del kinds[next(iter(kinds))]
            return kind

    def add(self, job: Job, report: ModelReport, call: Call, milliseconds: float) -> None:
        with self._lock:
            if not self._jobs or self._jobs[-1].job.id != job.id:
                self._begin(job)
            self._jobs[-1].calls[self.kind_of(report, call)].add(str(job.node), call, milliseconds)

    def _begin(self, job: Job) -> None:
        if self._jobs:
            self._tallies[self._jobs[-1]] = self._jobs[-1].tally()
        if len(self._jobs) == _JOBS:
            self._older = _sum([self._older, self._tallies.pop(self._jobs.popleft())])
        self._jobs.append(TimedJob(job, self._forecasts_of(job)))

    def note_forecasts(self, job: Job, skipped: int, calls: int) -> None:
        with self._lock:
            self._forecasts_of(job)[str(job.node)] = skipped / max(calls - skipped, 1)

    def _forecasts_of(self, job: Job) -> dict[str, float]:
        """A GPU's times may come in before or after the count of forecasts."""
        if self._forecasts[0] != job.id:
            self._forecasts = job.id, {}
        return self._forecasts[1]

    def adopt(self, pairs: dict[Kind, Pair]) -> None:
        """Earlier jobs are counted anew, so that those of before a first measurement count too."""
        with self._lock:
            self._jobs[-1].tally()
            for kind, pair in pairs.items():
                kind.pair = pair
            self._tallies = {timed: timed.tally() for timed in self._tallies}

    def newest_first(self) -> list[TimedJob]:
        with self._lock:
            return list(reversed(self._jobs))

    def last_job_of(self, *, row: int | None = None, model: int | None = None) -> TimedJob | None:
        """The last one with calls of that kind, or of that model, if the model is still there."""
        with self._lock:
            kinds = [kind for known in self._kinds.values() for kind in known.values()]
            wanted = {kind for kind in kinds if kind.id == row or kind.model == model}
            return next((it for it in reversed(self._jobs) if wanted & it.calls.keys()), None)

    def tally(self) -> Tally:
        with self._lock:
            last = [self._jobs[-1].tally()] if self._jobs else []
            return _sum([self._older, *self._tallies.values(), *last])

    def fill_reports(self) -> None:
        """Gives each model a row for each kind of call, oldest first. An unknown time is None."""
        with self._lock:
            latest = {kind: timed for timed in self._jobs for kind in timed.calls}
            for report, kinds in self._kinds.items():
                timed = sorted(latest.keys() & kinds.values(), key=lambda kind: kind.id)
                report.times = [_row(kind, latest[kind]) for kind in timed]

    def figures(self, timed: TimedJob) -> dict[str, Any]:
        """What the panel says of a job that has ended, in seconds. See web/types.d.ts."""
        with self._lock:
            timed.tally()
            pairs = {kind: timed.pair_for(kind) for kind in timed.calls}
            got_ready = any(calls.got_ready for calls in timed.calls.values())
            as_it_ran = not got_ready and all(timed.calls[k].agree_with(pairs[k]) for k in pairs)
            groups = defaultdict(list)
            for kind in pairs:
                groups[kind.model, kind.what].append(kind)
            parts: list[dict[str, Any]] = [
                {"model": model, "what": what} | _part(timed, kinds, as_it_ran)
                for (model, what), kinds in groups.items()
            ]
            is_known = all(pairs.values()) and not timed.is_parallel
            whole: dict[str, Any] = {"ours": timed.seconds, "without": None}
            if is_known and timed.seconds is not None:
                rest = max(timed.seconds - sum(c.total for c in timed.calls.values()) / 1000, 0)
                whole = {side: rest + sum(part[side] for part in parts) for side in whole}
            return whole | {
                "row": next(iter(pairs)).id,
                "took": timed.seconds,
                "as_it_ran": as_it_ran or not is_known,
                "got_ready": got_ready,
                "outdated": any(kind.pair and not pair for kind, pair in pairs.items()),
                "parallel": timed.is_parallel,
                "parts": parts,
            }


def _part(timed: TimedJob, kinds: list[Kind], as_it_ran: bool) -> dict[str, Any]:
    ours, without, is_slower = 0.0, 0.0, True
    for kind in kinds:
        calls = timed.calls[kind]
        if (pair := timed.pair_for(kind)) is None:
            total = sum(timed.calls[kind].total for kind in kinds)
            return {"ours": total / 1000, "without": None, "slower": False}
        both = (
            (calls.total, calls.total + calls.known_saving) if as_it_ran else calls.repeated(pair)
        )
        ours, without = ours + both[0], without + both[1]
        is_slower &= pair.without < _SLOWER * pair.ours
    is_slower &= without < _SLOWER * ours
    return {"ours": ours / 1000, "without": without / 1000, "slower": is_slower}


def _row(kind: Kind, timed: TimedJob) -> dict[str, Any]:
    pair, calls = timed.pair_for(kind), timed.calls[kind]
    ours = pair.ours if pair and not calls.agree_with(pair) else calls.pace
    return {
        "id": kind.id,
        "what": kind.what,
        "milliseconds": ours and round(ours, 2),
        "eager_milliseconds": round(pair.without, 2) if pair else None,
    }


def _sum(tallies: Iterable[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))
