"""Puts jobs in the order that switches least, and shares them out among the workers."""

import threading
from collections import defaultdict, deque
from collections.abc import Sequence

from .inputs import Input
from .jobs import Job

_WEIGHTS = {"CLIP", "VAE", "CONTROL_NET", "CLIP_VISION", "STYLE_MODEL", "UPSCALE_MODEL"}
_SIZES = ("width", "height", "length", "batch_size")

_Place = tuple[tuple[int, ...], Job]  # a job, behind the ranks of its costly values


def _cost(target: Input) -> int:
    """Of changing it between two jobs."""
    if "MODEL" in target.makes and target.at_source:
        return 6  # a checkpoint
    if target.makes & _WEIGHTS and target.at_source:
        return 5
    if target.makes & {"MODEL", "CLIP", "HOOKS"}:
        return 4 if target.kind == "COMBO" else 3  # a LoRA, and its strength
    if target.name in _SIZES:
        return 2
    return int("CONDITIONING" in target.makes)  # ComfyUI keeps the last prompt encoded


def _in_order(jobs: Sequence[Job]) -> list[_Place]:
    """Equal values come together, in the order of their first use."""
    targets = dict.fromkeys(target for job in jobs for target in job.values)
    costly = sorted(filter(_cost, targets), key=_cost, reverse=True)
    ranks: list[dict[str, int]] = [{} for _ in costly]
    places = []
    for job in jobs:
        chosen = (repr(job.values.get(target, target.saved)) for target in costly)
        pairs = zip(ranks, chosen, strict=True)
        places.append((tuple(rank.setdefault(value, len(rank)) for rank, value in pairs), job))
    return sorted(places, key=lambda place: place[0])


def ordered(jobs: Sequence[Job]) -> list[Job]:
    return [job for _, job in _in_order(jobs)]


class Schedule:
    """Each worker has a stretch of the order. One that runs out takes the end of the longest."""

    def __init__(self, jobs: Sequence[Job], workers: int) -> None:
        self._stretches: dict[str, deque[_Place]] = defaultdict(deque)
        self._unclaimed = deque(_in_order(jobs))
        self._returned: deque[Job] = deque()
        self._workers, self._waiting, self._unsettled = workers, len(jobs), len(jobs)
        self._changed = threading.Condition()

    @property
    def finished(self) -> bool:
        return not self._unsettled

    def take(self, worker: str) -> Job | None:
        """Waits while a job might still come back from another worker. None at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.finished)
            if self.finished:
                return None
            self._waiting -= 1
            return self._returned.popleft() if self._returned else self._next(worker)

    def take_ahead(self, worker: str) -> Job | None:
        """A job to queue behind the running one, unless another worker could start it sooner."""
        with self._changed:
            if self._returned or self._waiting < self._workers:
                return None
            self._waiting -= 1
            return self._next(worker)

    def give_back(self, job: Job) -> None:
        with self._changed:
            self._returned.append(job)
            self._waiting += 1
            self._changed.notify_all()

    def settle(self) -> None:
        """One job has its result."""
        with self._changed:
            self._unsettled -= 1
            if self.finished:
                self._changed.notify_all()

    def _next(self, worker: str) -> Job:
        if self._unclaimed:
            self._stretches[worker], self._unclaimed = self._unclaimed, deque()
        if not (own := self._stretches[worker]):
            longest = max(self._stretches.values(), key=len)
            own.extendleft(longest.pop() for _ in range(len(longest) - _cut(list(longest))))
        return own.popleft()[1]


def _cut(stretch: list[_Place]) -> int:
    """Near the middle, where the costliest switch would have been anyway."""

    def sameness(at: int) -> tuple[int, int]:
        pairs = enumerate(zip(stretch[at - 1][0], stretch[at][0], strict=True))
        shared = next((depth for depth, (a, b) in pairs if a != b), len(stretch[at][0]))
        return shared, abs(2 * at - len(stretch))

    margin = max(len(stretch) // 4, 1)
    return min(range(margin, len(stretch) - margin + 1), key=sameness, default=0)
