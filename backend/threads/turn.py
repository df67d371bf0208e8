"""Lets threads take turns, without ever waiting for a thread that may be waiting for us."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from ..base.packages import LIBRARIES, package_of

BUSY = "another thread is in the middle of a step, and in a hook or other code that takes its time"


class Turn:
    """A lock that may be held while callbacks and hooks run.

    Those can wait for another thread, which may then ask for the turn. So a thread gives up once
    the holder has stood still in such code for `patience` seconds. One thread can take it twice.
    """

    def __init__(self, patience: float) -> None:
        self._patience, self._lock = patience, threading.Lock()
        self._holder: int | None = None
        self._left_over: deque[Callable[[], None]] = deque()

    @contextmanager
    def taken(self, packages: Collection[str] = ()) -> Iterator[bool]:
        """Yields False if it gave up. Code of `packages` is known to wait for no thread."""
        if self._holder == threading.get_ident():
            yield True
        elif self._lock.acquire(blocking=False) or self._wait(packages):
            self._holder = threading.get_ident()
            try:
                yield True
            finally:
                self._release()
                self._catch_up()
        else:
            yield False

    def soon(self, work: Callable[[], None]) -> None:
        """Does the work in a turn: now, or else when the holder is done."""
        with self.taken() as is_ours:
            if is_ours:
                return work()
        self._left_over.append(work)
        self._catch_up()  # the holder may have left just now

    def _wait(self, packages: Collection[str]) -> bool:
        before = _place_in_other_code(self._holder, packages)
        while not self._lock.acquire(timeout=self._patience):
            now = _place_in_other_code(self._holder, packages)
            if now is not None and now == before:
                return False
            before = now
        return True

    def _catch_up(self) -> None:
        while self._left_over and self._lock.acquire(blocking=False):
            self._holder = threading.get_ident()
            try:
                while self._left_over:
                    self._left_over.popleft()()
            finally:
                self._release()

    def _release(self) -> None:
        self._holder = None
        self._lock.release()


def _place_in_other_code(thread: int | None, packages: Collection[str]) -> object:
    """Where the thread is, unless what it does was last asked for by us. Then it is None."""
    innermost = frame = sys._current_frames().get(thread or 0)
    while frame is not None and innermost is not None:
        module = frame.f_globals.get("__name__")
        package = package_of(module)
        waits_for_a_turn = module == __name__ and frame.f_code.co_name == "_wait"
        if waits_for_a_turn or (package not in LIBRARIES and package not in packages):
            return frame.f_code, frame.f_lasti, innermost.f_code, innermost.f_lasti
        if package == package_of(__name__):
            break
        frame = frame.f_back
    return None
