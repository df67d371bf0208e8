"""Keeps Python's collector of cycles out of work that a stray finaliser would spoil.

One that destroys an old CUDA graph voids a capture, and in a trace any would look like the model.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


class _Pauses:
    """The collector has one switch for all threads, so it stays off until the last pause ends."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finaliser may run at any point, and begin a pause
        self._count, self._was_on = 0, False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            self._count += 1
            if self._count == 1:
                self._was_on = gc.isenabled()
            gc.disable()
        try:
            yield
        finally:
            with self._lock:
                self._count -= 1
                if self._was_on and not self._count:
                    gc.enable()


paused = _Pauses()


@contextmanager
def set_apart() -> Iterator[Callable[[], object]]:
    """Older garbage is left alone inside it. It gives a function that collects the new garbage."""
    with paused():
        collect_youngest = partial(gc.collect, 0)
        collect_youngest()  # whatever survives is no longer among the youngest
        yield collect_youngest
