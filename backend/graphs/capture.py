"""Captures a CUDA graph so that no failure on the way spoils the context."""

import ctypes
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import torch

from ..base.errors import Unsupported, drop_frames
from ..threads import garbage
from ..threads.hold import other_threads_held
from ..torchutil import devices


class VoidCapture(RuntimeError):
    """The driver threw a capture away. The context is fine, but must not capture again.

    Under cudaMallocAsync the next capture would be given the addresses of this one's tensors,
    which can never be freed.
    """


class Piece(Protocol):
    def replay(self) -> None: ...


#: It may call its argument to end one graph and begin the next.
Recording = Callable[[Callable[[], None]], None]


def missing(device: torch.device) -> str | None:
    return None if device.type == "cuda" else "it needs a CUDA device"


class Capturer:
    """Makes all captures on one device, on one stream, while all other threads stand still."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream: torch.cuda.Stream | None = None
        self._thread = threading.local()
        self._spoilt = False

    def capture(self, work: Recording, sibling: Any) -> list[Piece]:
        if self._spoilt:
            raise Unsupported("the driver discarded an earlier one. Restart to try again")
        devices.synchronize(self.device)  # so that no other thread is waiting for our kernels
        try:
            with other_threads_held():
                if self._stream is None or not hasattr(self._thread, "has_workspaces"):
                    self._stream = capture_stream(self.device, self._stream)
                    self._thread.has_workspaces = True
                return [*capture(work, self._stream, sibling)]
        except VoidCapture:
            self._spoilt = True
            raise

    @contextmanager
    def dropping_graphs(self, any_exist: bool) -> Iterator[None]:
        """No replay is under way inside it, and afterwards the driver has their memory back."""
        if any_exist:
            devices.synchronize(self.device)
        yield
        if any_exist:
            return_graph_memory(self.device)


def capture_stream(
    device: torch.device, stream: torch.cuda.Stream | None = None
) -> torch.cuda.Stream:
    """A stream on which this thread has its cuBLAS workspaces, so that no capture owns them."""
    stream = torch.cuda.Stream(device) if stream is None else stream
    with torch.cuda.stream(stream):
        square = torch.zeros(64, 64, dtype=torch.float16, device=device)
        torch.addmm(square[0], square, square @ square)
    stream.synchronize()
    return stream


def capture(
    work: Recording, stream: torch.cuda.Stream, sibling: torch.cuda.CUDAGraph | None
) -> list[torch.cuda.CUDAGraph]:
    """`work` must keep no tensor that it allocates beyond the end of a graph.

    The graphs share `sibling`'s memory.
    No other thread may run meanwhile: the switches that it sets are the whole process's.
    """
    graphs: list[torch.cuda.CUDAGraph] = []
    pool = sibling.pool() if sibling is not None else torch.cuda.graph_pool_handle()
    failure: BaseException | None = None

    def begin() -> None:
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin(pool, capture_error_mode="thread_local")

    def cut() -> None:
        if not _is_intact():
            raise VoidCapture("the device was synchronised during the capture")
        collect()
        graphs[-1].capture_end()
        begin()

    devices.synchronize(stream.device)
    # Destroying an old graph would void the capture, yet its own tensors must be freed inside it.
    with torch.cuda.stream(stream), warnings.catch_warnings(), garbage.set_apart() as collect:
        warnings.simplefilter("ignore")
        begin()
        try:
            with _refusing_syncs():
                work(cut)
        except BaseException as error:
            failure = error
            if _is_intact():
                drop_frames(error)  # captured tensors may only be freed inside the capture
            else:
                # Freeing one of its tensors would abort the process, even while it exits.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))
        if _is_intact():
            collect()
        try:
            graphs[-1].capture_end()
        except RuntimeError as error:
            _recover(stream.device, pool)
            if isinstance(failure, Exception | None):
                raise VoidCapture("the device was synchronised during the capture") from error
    if failure is None:
        return graphs
    try:
        raise failure
    finally:
        failure = None  # its traceback holds this frame, and a cycle would keep the graphs


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """Torch then raises before it waits for the device. The wait itself would void the capture."""
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def _is_intact() -> bool:
    driver = _driver()
    if driver is None:
        return True
    state = ctypes.c_int()
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    return driver.cuStreamIsCapturing(stream, ctypes.byref(state)) == 0 and state.value == 1


def _recover(device: torch.device, pool: Any) -> None:
    """After a void capture, the allocator and the random generator still think it is running."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
    for _ in range(2):  # the first attempt may only collect the pending error
        with suppress(RuntimeError):
            torch.zeros(1, device=device)
    empty = torch.cuda.CUDAGraph()
    empty.capture_begin(capture_error_mode="thread_local")
    empty.capture_end()


def return_graph_memory(device: torch.device) -> None:
    """Hand the memory of deleted graphs back to the driver, which otherwise keeps it for more."""
    devices.synchronize(device)
    devices.empty_cache(device)
    driver = _driver()
    if driver is not None:
        driver.cuDeviceGraphMemTrim(device.index)


def _driver() -> Any:
    if torch.version.cuda is None:
        return None
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
