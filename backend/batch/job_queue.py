"""Puts jobs in the order that switches least, and shares them out among the workers."""

import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence

from .graph.inputs import Input
from .jobs import Job

_WEIGHTS = {"MODEL", "CLIP", "VAE", "CONTROL_NET", "CLIP_VISION", "STYLE_MODEL", "UPSCALE_MODEL"}
_SIZES = ("width", "height", "length", "batch_size")


def _loads_weights(target: Input) -> bool:
    return target.at_source and bool(target.makes & _WEIGHTS)


def _cost(target: Input) -> int:
    """Of changing it between two jobs."""
    if _loads_weights(target):
        return 6 if "MODEL" in target.makes else 5  # a checkpoint, or other weights
    if target.makes & {"MODEL", "CLIP", "HOOKS"}:
        return 4 if target.kind == "COMBO" else 3  # a LoRA, and its strength
    if target.name in _SIZES:
        return 2
    return int("CONDITIONING" in target.makes)  # ComfyUI keeps the last prompt encoded


def _kinds(job: Job, varied: Sequence[Input]) -> Iterator[Hashable]:
    """Jobs of one kind probably need the same code. Sizes matter for attention kernels."""
    yield "any"
    for target in varied:
        if target.name in ("cfg", "batch_size"):  # a batch of one has code of its own
            yield target, job.value(target) == 1
        elif _loads_weights(target) or target.name in (*_SIZES, "precision"):
            yield target, repr(job.value(target))


def _varied(jobs: Sequence[Job]) -> list[Input]:
    return list(dict.fromkeys(target for job in jobs for target in job.values))


def _ranks(jobs: Sequence[Job]) -> dict[Job, tuple[int, ...]]:
    """Each job's costly values, the costliest first, numbered in the order of their first use."""
    costly = sorted(filter(_cost, _varied(jobs)), key=_cost, reverse=True)
    numbers: dict[Input, dict[Hashable, int]] = {target: {} for target in costly}
    return {
        job: tuple(seen.setdefault(repr(job.value(t)), len(seen)) for t, seen in numbers.items())
        for job in jobs
    }


def ordered(jobs: Sequence[Job]) -> list[Job]:
    return sorted(jobs, key=_ranks(jobs).__getitem__)


class JobQueue:
    """Each worker has a stretch of the order. One that runs out takes the end of the longest.

    With `share_code`, the first job of each kind is a pilot: other jobs of that kind wait for it,
    and then find its compiled code. If it turns out to need none, they wait no longer.
    """

    def __init__(self, jobs: Sequence[Job], workers: int, *, share_code: bool = False) -> None:
        self._ranks, self._workers, self._share_code = _ranks(jobs), workers, share_code
        self._unclaimed = deque(sorted(jobs, key=self._ranks.__getitem__))
        self._stretches: dict[str, deque[Job]] = defaultdict(deque)
        self._returned: deque[Job] = deque()
        self._waiting = self._unfinished = len(jobs)
        self._varied = _varied(jobs)
        self._known_kinds: set[Hashable] = set()
        self._pilots: dict[Job, set[Hashable]] = {}
        self._changed = threading.Condition()

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def take(self, worker: str) -> Job | None:
        """Waits for a pilot, or while a job might come back from a worker. None at the end."""
        with self._changed:
            while not self.finished:
                if self._waiting and (job := self._take_next(worker)):
                    return job
                self._changed.wait()
        return None

    def take_ahead(self, worker: str) -> Job | None:
        """A job to queue behind the running one, unless another worker could start it sooner."""
        with self._changed:
            plenty = not self._returned and self._waiting >= self._workers
            return self._take_next(worker) if plenty else None

    def give_back(self, job: Job) -> None:
        with self._changed:
            self._pilots.pop(job, None)
            self._returned.append(job)
            self._waiting += 1
            self._changed.notify_all()

    def is_awaited(self, job: Job) -> bool:
        return bool(self._pilots.get(job))

    def stop_awaiting(self, job: Job) -> None:
        with self._changed:
            self._known_kinds |= self._pilots.pop(job, set())
            self._changed.notify_all()

    def end(self, job: Job, *, succeeded: bool = True) -> None:
        with self._changed:
            if succeeded:
                self.stop_awaiting(job)
            self._pilots.pop(job, None)
            self._unfinished -= 1
            self._changed.notify_all()

    def _take_next(self, worker: str) -> Job | None:
        jobs = self._returned or self._stretch(worker)
        if self._share_code:
            new = set(_kinds(jobs[0], self._varied)) - self._known_kinds
            if any(new & awaited for awaited in self._pilots.values()):
                return None
            self._pilots[jobs[0]] = new
        self._waiting -= 1
        return jobs.popleft()

    def _stretch(self, worker: str) -> deque[Job]:
        if self._unclaimed:
            self._stretches[worker], self._unclaimed = self._unclaimed, deque()
        if not (own := self._stretches[worker]):
            longest = max(self._stretches.values(), key=len)
            taken = len(longest) - _cut([self._ranks[job] for job in longest])
            own.extendleft(longest.pop() for _ in range(taken))
        return own


def _cut(ranks: list[tuple[int, ...]]) -> int:
    """Near the middle, where the costliest switch would have been anyway."""

    def sameness(at: int) -> tuple[int, int]:
        pairs = enumerate(zip(ranks[at - 1], ranks[at], strict=True))
        shared = next((depth for depth, (a, b) in pairs if a != b), len(ranks[at]))
        return shared, abs(2 * at - len(ranks))

    margin = max(len(ranks) // 4, 1)
    return min(range(margin, len(ranks) - margin + 1), key=sameness, default=0)
