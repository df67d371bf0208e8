"""A few buffers in VRAM that streamed weights take turns in, filled while the GPU computes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

#: One is being read and one is being filled. The third evens out blocks of different sizes.
BUFFERS = 3
ALIGNMENT = 512  # bytes, of each tensor in a buffer


def has_streams(device: torch.device) -> bool:
    """Those of a CPU do all their work at once."""
    return device.type in ("cuda", "cpu")


class Buffer:
    def __init__(self, device: torch.device) -> None:
        event = torch.get_device_module(device).Event
        self.bytes = torch.empty(0, dtype=torch.uint8, device=device)
        #: Each marks the end of the latest work of its kind that was queued on this buffer.
        self.uploaded, self.read, self.downloaded = event(), event(), event()
        self.content: object = None  # whose bytes it has, once `uploaded` has passed
        self.in_use = False


class Ring:
    """Transfers run on streams of their own, and wait only for the work on the same buffer."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api: Any = torch.get_device_module(device)
        on_device = {} if device.type == "cpu" else {"device": device}
        self._up, self._down = (self._api.Stream(**on_device) for _ in range(2))
        self._compute: Any = None
        self.buffers = [Buffer(device) for _ in range(BUFFERS)]

    def begin_step(self) -> None:
        self._compute = self._api.current_stream(self._device)

    def grow(self, buffer: Buffer, size: int) -> None:
        """Its old memory goes first, unless the caller still has views of it."""
        size = max(size, *(other.bytes.nbytes for other in self.buffers))
        # The allocator knows only of the computing stream, so that must be the last to use it.
        buffer.uploaded.wait(self._compute)
        buffer.downloaded.wait(self._compute)
        buffer.content, buffer.bytes = None, buffer.bytes.new_empty(0)
        with torch.inference_mode(False):
            buffer.bytes = torch.empty(size, dtype=torch.uint8, device=self._device)
        buffer.read.record(self._compute)  # queued work may still use that memory for other things

    @contextmanager
    def uploading(self, buffer: Buffer) -> Iterator[None]:
        buffer.read.wait(self._up)
        buffer.downloaded.wait(self._up)
        try:
            with self._on(self._up):
                yield
        finally:
            buffer.uploaded.record(self._up)

    @contextmanager
    def downloading(self, buffer: Buffer) -> Iterator[None]:
        buffer.read.wait(self._down)
        self._down.wait_stream(self._up)  # an upload may still read the RAM that this overwrites
        try:
            with self._on(self._down):
                yield
        finally:
            buffer.downloaded.record(self._down)

    def acquire(self, buffer: Buffer) -> None:
        """What is launched from now on sees its upload."""
        buffer.uploaded.wait(self._compute)
        buffer.in_use = True

    def release(self, buffer: Buffer) -> None:
        buffer.read.record(self._compute)
        buffer.in_use = False

    def finish_uploads(self) -> None:
        for buffer in self.buffers:
            buffer.uploaded.synchronize()

    def finish(self) -> None:
        """After this, the buffers and the RAM that they are filled from may go."""
        self.finish_uploads()
        for buffer in self.buffers:
            buffer.downloaded.synchronize()

    def _on(self, stream: Any) -> AbstractContextManager[Any]:
        """A stream's own context manager takes a tenth of the time of `torch.cuda.stream`."""
        return nullcontext() if self._device.type == "cpu" else stream
