"""Holds all other threads of Python still, each between two of its instructions.

A capture concerns the whole process. Meanwhile another thread cannot wait for the device, empty the
cache or draw from the default generator, nor under cudaMallocAsync even drop a tensor. No lock of
ours would stop code that does not know of it.

A thread cannot be stopped inside native code, so we wait for each to come out, unless `waits` knows
that call for a wait. That goes by the call's name, and threads that run no Python are not seen at
all. A mistake of either kind can void a capture, but never changes a result.
"""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import starmap
from operator import attrgetter, methodcaller
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ..base.errors import ThreadBusy
from . import garbage, waits
from .interrupts import Interrupts

# All in seconds.
_PATIENCE = 0.25  # for the calls that other threads are in
_LITTLE_PATIENCE = 0.005  # for one that we have waited for in vain before
_LONGEST_HOLD = 10.0  # by then the holder must be waiting for a thread that it holds
_LOOK_EVERY, _MOMENT = 0.02, 0.0002


@dataclass
class _Hold:
    spared: threading.Thread | None  # it works for the holder
    holder: int = field(default_factory=threading.get_ident)
    limit: float = field(default_factory=lambda: time.monotonic() + _LONGEST_HOLD)
    #: The threads that have stopped, and whether each is going on by single instructions.
    stopped: dict[int, bool] = field(default_factory=dict)
    over: threading.Event = field(default_factory=threading.Event)

    @property
    def free(self) -> tuple[int | None, ...]:
        return self.holder, None if self.spared is None else self.spared.ident


class _Holds:
    """One at a time, since a process has one set of threads."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._current: _Hold | None = None
        self._interrupts = Interrupts(self._stop)
        self._slow_calls: set[tuple[CodeType, int]] = set()

    @contextmanager
    def __call__(self, spared: threading.Thread | None = None) -> Iterator[None]:
        """Raises `ThreadBusy` if a thread stays in native code that may be using CUDA."""
        with self._turn, garbage.paused(), self._interrupts.enabled():
            hold = self._current = _Hold(spared)
            try:
                self._await_all(hold)
                yield
            finally:
                self._current = None
                hold.over.set()

    def _await_all(self, hold: _Hold) -> None:
        started = time.monotonic()
        while running := self._still_running(hold):
            calls = {(frame.f_code, frame.f_lasti) for frame in running}
            patience = _LITTLE_PATIENCE if calls & self._slow_calls else _PATIENCE
            if time.monotonic() - started > patience:
                self._slow_calls |= calls
                where = f"{Path(running[0].f_code.co_filename).name}, line {running[0].f_lineno}"
                raise ThreadBusy(f"another thread may be using the GPU ({where})")
            del running  # a frame keeps its thread's variables alive
            time.sleep(_MOMENT)
        self._slow_calls.clear()

    def _still_running(self, hold: _Hold) -> list[FrameType]:
        """A thread that waits need not stop yet. It will, before it does anything else."""
        interrupted = _innermost_frames(hold)
        self._interrupts.interrupt(interrupted.values())
        return [
            frame
            for thread, frame in _innermost_frames(hold).items()
            if frame is not interrupted.get(thread) or not waits.is_waiting(frame)
        ]

    def _stop(self, frame: FrameType) -> bool:
        """On an interrupted thread. True if it may only go on by one instruction.

        It does so while it may have a lock that the holder waits for.
        """
        thread = threading.get_ident()
        while (hold := self._current) and thread not in hold.free and time.monotonic() < hold.limit:
            pause = _MOMENT if hold.stopped.get(thread) else _LOOK_EVERY
            hold.stopped[thread], place = False, _place_of(hold.holder)
            stuck = not hold.over.wait(pause) and place[:2] == _place_of(hold.holder)[:2]
            if stuck and place and _may_block(frame, *place):
                hold.stopped[thread] = True
                return True
        return False


def _innermost_frames(hold: _Hold) -> dict[int, FrameType]:
    frames = sys._current_frames()
    for thread in (*hold.free, *hold.stopped):
        frames.pop(thread or 0, None)
    return frames


def _place_of(thread: int) -> tuple[Any, ...]:
    """Its code, offset and globals.

    They are read in one native call. If we held its frame for a moment, its tensors might outlive
    a capture.
    """
    frames = filter(None, map(methodcaller("get", thread), starmap(sys._current_frames, [()])))
    return next(map(attrgetter("f_code", "f_lasti", "f_globals"), frames), ())


def _may_block(frame: FrameType, code: CodeType, offset: int, module: dict[str, Any]) -> bool:
    """Whether that instruction takes a lock that `frame` or one of its callers might have."""
    return any(
        outer.f_globals is module and waits.may_own_lock(outer.f_code, code, offset)
        for outer, _ in traceback.walk_stack(frame)
    )


def other_threads_wait() -> bool:
    """For something other than the end of a hold."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    codes = (outer.f_code for frame in frames.values() for outer, _ in traceback.walk_stack(frame))
    return all(map(waits.is_waiting, frames.values())) and _Holds._stop.__code__ not in codes


other_threads_held = _Holds()
