"""Runs seconds of Python in short slices, while the thread that gives them stands still.

A thread that ran freely would take the GIL from a job at every turn. This one stops only at its
pause points, where it holds none of the locks that other code takes, apart from those of imports.
"""

import dis
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

from . import garbage

#: It stands around each pause. It is told whether an import is under way, and calls the function
#: that it is given, which waits.
Guard = Callable[[bool, Callable[[], None]], None]

_LOOK_EVERY, _MOMENT = 0.01, 0.001  # seconds


class Sliced(threading.Thread):
    """The work begins with its first slice."""

    def __init__(self, name: str, work: Callable[[], object]) -> None:
        super().__init__(name=name, daemon=True)
        self._work: Callable[[], object] | None = work
        self._may_go_on: Callable[[], bool] = bool
        self._guards: list[Guard] = []
        self._error: BaseException | None = None
        self._giving = threading.Lock()
        self._granted = threading.Event()

    @property
    def done(self) -> bool:
        return self._work is None

    def give(self, may_go_on: Callable[[], bool]) -> None:
        """Until a pause point where `may_go_on` is false. It raises what the work raises."""
        with self._giving, garbage.paused():
            if not self.done:
                self._may_go_on = may_go_on
                self._granted.set()
                if self.ident is None:
                    self._begin()
                while self._granted.is_set() and not self.done:
                    time.sleep(_MOMENT)  # a hold would take a wait on a lock for a deadlock
            error, self._error = self._error, None
        if error is not None:
            raise error

    def _begin(self) -> None:
        with suppress(RuntimeError):  # without a thread to spare, a later slice tries again
            return self.start()
        self._granted.clear()

    def run(self) -> None:
        try:
            if self._work is not None:
                self._work()
        except BaseException as error:
            self._error = error
        finally:
            self._work = None

    def pause_if_due(self, *, importing: bool) -> None:
        is_ours = self._granted.is_set() and self._may_go_on()
        if is_ours or (importing and _another_waits_for_an_import()):
            return
        wait: Callable[[], None] = functools.partial(self._wait, importing)
        for guard in self._guards:
            wait = functools.partial(guard, importing, wait)
        wait()

    def _wait(self, importing: bool) -> None:
        # A trace function would keep a capture from holding this thread.
        tracer = sys.gettrace()
        sys.settrace(None)
        with garbage.paused.lifted():
            self._granted.clear()
            while not self._granted.wait(_LOOK_EVERY if importing else None):
                if _another_waits_for_an_import():
                    break
        sys.settrace(tracer)

    @contextmanager
    def guarded(self, guard: Guard) -> Iterator[None]:
        self._guards.append(guard)
        try:
            yield
        finally:
            self._guards.pop()


def pause_point(*, importing: bool = False) -> None:
    """It does nothing on other threads."""
    if isinstance(thread := threading.current_thread(), Sliced):
        thread.pause_if_due(importing=importing)


@contextmanager
def guarded(guard: Guard) -> Iterator[None]:
    if isinstance(thread := threading.current_thread(), Sliced):
        with thread.guarded(guard):
            yield
    else:
        yield


@contextmanager
def pausing_between_imports() -> Iterator[None]:
    """It may pause at each call by a module that is being imported, or by what that calls."""

    def on_call(frame: FrameType, *_: object) -> None:
        caller = frame.f_back
        if caller and not _is_module(caller) and _is_module(caller.f_back):
            caller = None if _may_lock(caller.f_code) else caller.f_back
        if _is_module(caller):
            pause_point(importing=True)

    previous = sys.gettrace()
    if isinstance(threading.current_thread(), Sliced):
        sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def _is_module(frame: FrameType | None) -> bool:
    return bool(frame and frame.f_code.co_name == "<module>" and "__spec__" in frame.f_globals)


@functools.lru_cache(maxsize=256)
def _may_lock(code: CodeType) -> bool:
    return "acquire" in code.co_names or any("WITH" in i.opname for i in dis.get_instructions(code))


def _another_waits_for_an_import() -> bool:
    codes = (frame.f_code for frame in sys._current_frames().values())
    return any(code.co_name == "acquire" and "importlib" in code.co_filename for code in codes)


def until(deadline: float) -> Callable[[], bool]:
    return lambda: time.monotonic() < deadline


class Lock:
    """Whoever wants it from paused work lets that work finish. One thread can take it twice."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders: list[threading.Thread] = []

    def __enter__(self) -> None:
        while not self._lock.acquire(timeout=_LOOK_EVERY):
            for holder in self._holders[:1]:
                if isinstance(holder, Sliced):
                    holder.give(lambda: True)
        self._holders.append(threading.current_thread())

    def __exit__(self, *_: Any) -> None:
        self._holders.pop()
        self._lock.release()
