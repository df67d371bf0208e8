"""Keeps Python's collector of cycles out of work that a stray finaliser would spoil.

One that destroys an old CUDA graph voids a capture, and in a trace any would look like the model.
"""

import gc
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


class _Pauses:
    """The collector has one switch for all threads, so it stays off until the last pause ends."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finaliser may run at any point, and begin a pause
        self._count, self._was_on = 0, False
        self._by_thread: Counter[int] = Counter()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self._add(1)
        try:
            yield
        finally:
            self._add(-1)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Meanwhile this thread's pauses do not count, since it sleeps."""
        self._add(-(own := self._by_thread[threading.get_ident()]))
        try:
            yield
        finally:
            self._add(own)

    def _add(self, pauses: int) -> None:
        with self._lock:
            before, self._count = self._count, self._count + pauses
            self._by_thread[threading.get_ident()] += pauses
            if self._count:
                self._was_on = self._was_on if before else gc.isenabled()
                gc.disable()
            elif before and self._was_on:
                gc.enable()


paused = _Pauses()


@contextmanager
def set_apart() -> Iterator[Callable[[], object]]:
    """Older garbage is left alone inside it. It gives a function that collects the new garbage."""
    with paused():
        collect_youngest = partial(gc.collect, 0)
        collect_youngest()  # whatever survives is no longer among the youngest
        yield collect_youngest
