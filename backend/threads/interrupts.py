"""Has other threads call a function before their next instruction of Python, as a debugger does."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, chain, filterfalse, repeat, takewhile
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

from ..base.errors import ThreadBusy

#: Gets the frame that is about to go on. True asks to be called at the next instruction too.
Handler = Callable[[FrameType], bool]

_SPARE_TOOLS = (3, 4)  # of `sys.monitoring`; the others are reserved by convention


class _ByMonitoring:
    """From Python 3.12, which has hooks for all threads at once."""

    def __init__(self, handler: Handler) -> None:
        self._handler, self._api = handler, getattr(sys, "monitoring")  # noqa: B009
        self._codes: list[CodeType] = []
        self._tool: int | None = None

    @contextmanager
    def enabled(self) -> Iterator[None]:
        api, events = self._api, self._api.events
        tool = next((tool for tool in _SPARE_TOOLS if api.get_tool(tool) is None), None)
        if tool is None:
            raise ThreadBusy("other tools have taken the hooks that hold threads back")
        api.use_tool_id(tool, "warmstart")
        try:
            self._tool = tool
            for event in (events.PY_START, events.PY_RESUME, events.INSTRUCTION):
                api.register_callback(tool, event, self._on_event)
            api.set_events(tool, events.PY_START | events.PY_RESUME)
            yield
        finally:
            self._tool = None
            api.set_events(tool, 0)
            while self._codes:
                api.set_local_events(tool, self._codes.pop(), 0)
            api.free_tool_id(tool)

    def interrupt(self, frames: Iterable[FrameType]) -> None:
        for frame in frames:
            with suppress(TypeError, ValueError):  # from another thread, just as the hooks went
                self._api.set_local_events(self._tool, frame.f_code, self._api.events.INSTRUCTION)
                self._codes.append(frame.f_code)

    def _on_event(self, *_: object) -> None:
        if self._handler(frame := sys._getframe(1)):
            self.interrupt(filter(None, (frame, frame.f_back)))


class _ThreadState(ctypes.Structure):
    """The start of `PyThreadState` in Python 3.10 and 3.11, whose layouts are final."""

    _fields_ = (
        ("links", ctypes.c_void_p * (4 if sys.version_info < (3, 11) else 3)),
        ("counters", ctypes.c_int * (4 if sys.version_info < (3, 11) else 7)),
        *((name, ctypes.c_void_p) for name in ("frame", "profiling", "tracing")),
        *((name, ctypes.c_void_p) for name in ("profiler", "tracer")),
    )


class _ByTracing:
    """Before that, each thread has a trace function, and only the C API can set another's.

    A thread takes ours off by itself, when it is first interrupted and nothing wants it any more.
    """

    def __init__(self, handler: Handler) -> None:
        self._handler, self._tracer = handler, self._on_event

    @contextmanager
    def enabled(self) -> Iterator[None]:
        yield

    def interrupt(self, frames: Iterable[FrameType]) -> None:
        calling, ours = _what_calls_tracers(), (None, id(self._tracer))
        if set(map(attrgetter("tracer"), _other_states())).difference(ours):
            raise ThreadBusy("another thread is tracing a block, or is under a debugger")
        self._follow(frames)
        untraced = map(ctypes.addressof, filterfalse(attrgetter("tracing"), _other_states()))
        list(map(_api("_PyEval_SetTrace", 3), untraced, repeat(calling), repeat(ours[1])))

    def _follow(self, frames: Iterable[FrameType]) -> None:
        for frame in frames:
            frame.f_trace, frame.f_trace_opcodes = self._tracer, True

    def _on_event(self, frame: FrameType, *_: object) -> None:
        if self._handler(frame):
            self._follow(filter(None, (frame, frame.f_back)))
        else:
            if sys.gettrace() is self._tracer:
                sys.settrace(None)
            if frame.f_trace is self._tracer:
                frame.f_trace, frame.f_trace_opcodes = None, False
        if sys.version_info < (3, 11):
            # It now writes the frame's variables back, including those shared with other threads.
            frame.f_locals  # noqa: B018  (reading them takes their present values)


def _other_states() -> Iterator[_ThreadState]:
    """A state is freed when its thread ends. So this runs no Python, and none can end meanwhile.

    Whatever consumes it must run none either, and the collector of cycles must be off.
    """
    first = map(_api("PyInterpreterState_ThreadHead", 1), [_api("PyInterpreterState_Get", 0)()])
    addresses = takewhile(bool, accumulate(chain(first, repeat(0)), _api("PyThreadState_Next", 1)))
    return map(_ThreadState.from_address, filter(_api("PyThreadState_Get", 0)().__ne__, addresses))


@functools.cache
def _what_calls_tracers() -> int:
    """The address of the C function through which `sys.settrace` calls Python."""
    state, previous = _ThreadState.from_address(_api("PyThreadState_Get", 0)()), sys.gettrace()
    sys.settrace(tracer := lambda *_: None)
    calling, found = state.tracing, state.tracer
    sys.settrace(previous)
    if found != id(tracer):
        raise ThreadBusy("this build of Python cannot hold other threads back")
    return int(calling)


@functools.cache
def _api(name: str, pointers: int) -> Any:
    """It keeps the GIL, and ignores further arguments."""
    kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * pointers)
    return kind((name, ctypes.pythonapi))


Interrupts = _ByMonitoring if sys.version_info >= (3, 12) else _ByTracing
