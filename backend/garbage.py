"""Keeps Python's collector of cycles out of work that a stray finaliser would spoil."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def paused() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def set_apart() -> Iterator[Callable[[], object]]:
    """Older garbage is left alone inside it. It gives a function that collects the new garbage."""
    with paused():
        collect_youngest = partial(gc.collect, 0)
        collect_youngest()  # whatever survives is no longer among the youngest
        yield collect_youngest
