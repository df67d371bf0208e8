"""Decides when workers start and end, and which one gets a job."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..base.machine import cores
from .worker import Worker, has_ram_to_spare, most_workers

# A change of settings may need another variant, and a worker takes seconds to start. So one stays
# for a while after the last job, as long as steps keep coming. All in seconds.
_WARM_AFTER_A_JOB, _WARM_AFTER_A_STEP, _WARM_FOR_A_LOAD = 60.0, 4.0, 30.0
_CORES_TO_START_EARLY = 4  # with fewer, a worker's imports would slow the sampler


class Pool:
    """Only the queue's thread starts and stops them. A worker's `card` says what it is good for."""

    def __init__(self, linger: float, news: Callable[[], None]) -> None:
        """`news` is called when a worker is ready, has answered or has ended."""
        self.workers: list[Worker] = []
        self.sampler_waits = False
        self._linger, self._news = linger, news
        self._last_busy = self._warm_until = 0.0
        self._expected: list[str] = []

    @property
    def is_empty(self) -> bool:
        return not self.workers and not self._expected

    def expect(self, cards: list[str]) -> None:
        """From any thread."""
        if cores() >= _CORES_TO_START_EARLY:
            self._last_busy = time.monotonic()
            self._warm_until = self._last_busy + _WARM_FOR_A_LOAD
            self._expected = cards[len(self.workers) :]

    def keep_warm(self) -> None:
        """From any thread."""
        self._warm_until = time.monotonic() + _WARM_AFTER_A_STEP

    def take(self, card: str, waiting: int, *, urgent: bool) -> Worker | None:
        """For a job behind `waiting` others of its card, which have found none.

        A worker that is still importing would keep it longer than one that is busy.
        """
        own = [worker for worker in self.workers if worker.card == card]
        idle = sorted((w for w in own if not w.busy), key=lambda w: (not w.ready, not w.used))
        if idle and idle[0].ready:
            return idle[0]
        if len(idle) <= waiting:
            others = [w for w in self.workers if w.card != card and not w.busy]
            if others and len(self.workers) >= most_workers():
                self.stop(others[-1])
            idle += self._start(card, low_priority=not urgent)
        return idle[0] if idle and not any(worker.ready for worker in own) else None

    def take_spare(self, card: str) -> Worker | None:
        """For a job that nobody needs yet. Workers that are starting are for other jobs."""
        own = [worker for worker in self.workers if worker.card == card]
        if not own:
            return self.take(card, 0, urgent=False)
        return next((worker for worker in own if worker.ready and not worker.busy), None)

    def adjust(self, coming: Sequence[str], waiting: Sequence[str]) -> None:
        """Given the cards of the jobs that this process has yet to trace, and of those in line."""
        now = time.monotonic()
        idle = [worker for worker in self.workers if not worker.busy]
        if len(idle) < len(self.workers):
            self._last_busy = now
        lingering = self.sampler_waits or now < self._last_busy + self._linger
        warm = now < min(self._last_busy + _WARM_AFTER_A_JOB, self._warm_until)
        warm = warm and bool(idle) and has_ram_to_spare()
        wanted = [*coming, *waiting]
        for worker in idle:
            # One that ended unused stays to fail a job, or we would start them without end.
            if worker.used and worker.process.poll() is not None:
                self.stop(worker)
            elif worker.card in wanted and not worker.has_vram:
                wanted.remove(worker.card)
            elif not lingering and (worker.has_vram or not warm):
                self.stop(worker)
        cards, self._expected = self._expected, []
        if cores() >= _CORES_TO_START_EARLY:
            cards += wanted[: len(coming)]
        for card in cards:
            with suppress(OSError):
                self._start(card, low_priority=not self.sampler_waits)

    def stop(self, worker: Worker) -> None:
        try:
            worker.stop()
        finally:
            self.workers = [other for other in self.workers if other is not worker]

    def stop_all(self) -> None:
        self._expected = []
        for worker in self.workers:
            with suppress(BaseException):
                self.stop(worker)

    def _start(self, card: str, *, low_priority: bool) -> list[Worker]:
        if len(self.workers) >= most_workers():
            return []
        worker = Worker(low_priority=low_priority, card=card, news=self._news)
        self.workers = [*self.workers, worker]
        return [worker]
