"""The Comfy compiler of later releases, which records a step's allocations and replays them.

A model opens a recording around its step or its loop over blocks. comfy-aimdo then serves this
thread's allocations on the current stream. It fails the job if one of them is freed in another
block than its own.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from warmstart.base.errors import Unsupported

from .compat import Differs, explain

_FLAG = "disable_comfy_compiler"


def _host() -> Any:
    """Not imported here, since a worker would wait seconds for it. A model that records has."""
    return sys.modules.get("comfy.model_prefetch")


def is_on(device: torch.device) -> bool:
    """Whether a model that asks for a recording now would get one."""
    enabled = getattr(_host(), "malloc_graph_enabled", None)
    return hasattr(_host(), "malloc_graph_begin") and (enabled is None or bool(enabled(device)))


def suits_us() -> bool:
    """With torch's own allocator, one recorded allocation holds many tensors, ours among them.

    The flag is for ComfyUI's developers. It fails a step that allocates unlike the first.
    """
    is_strict = getattr(sys.modules["comfy.cli_args"].args, "assert_graph_breaks", False)
    return not is_strict and torch.cuda.get_allocator_backend() == "cudaMallocAsync"


def current() -> Any:
    """This thread's recording, open or not. It keeps its memory between steps."""
    return getattr(_host(), "MALLOC_GRAPHS", {}).get(threading.get_ident())


def current_if_open() -> Any:
    return graph if (graph := current()) is not None and graph._comfy_active else None


def rogues() -> int:
    """How many of its allocations have outlived their block or their step."""
    return 0 if (graph := current()) is None else int(graph.rogue_count)


def discard() -> None:
    """Its tensors that are still in use become ordinary ones, and the rest of its memory goes."""
    if current() is not None:
        _host().cleanup_malloc_graph()


def try_stepping_aside(device: torch.device, other: torch.cuda.Stream) -> None:
    """Raises unless what is allocated while the recording follows `other` stays out of it."""
    with turned_off(device):  # as rare work will need it to be
        pass
    _host().malloc_graph_begin(device)
    try:
        graph = current_if_open()
        with graph.use_stream(other):
            aside = torch.empty(1, device=device)
        was_aside, recorded = not graph.peak_used, torch.empty_like(aside)
        is_as_expected = was_aside and graph.peak_used and not rogues()
    finally:
        _host().cleanup_malloc_graph()
    del recorded
    if not is_as_expected or current() is not None:
        raise Differs("its compiler records other allocations")


class _Switch:
    """ComfyUI's own switch is one for all threads, so it stays off until the last use ends."""

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, False

    @property
    def is_ours(self) -> bool:
        return self._users > 0

    @contextmanager
    def __call__(self, device: torch.device) -> Iterator[None]:
        settings = vars(sys.modules["comfy.cli_args"].args)
        with self._lock:
            self._before = self._before if self._users else settings.get(_FLAG, False)
            self._users, settings[_FLAG] = self._users + 1, True
        try:
            if is_on(device):
                raise Unsupported(explain(Differs("its compiler cannot be turned off")))
            discard()
            yield
        finally:
            with self._lock:
                self._users -= 1
                settings[_FLAG] = True if self._users else self._before


turned_off = _Switch()
