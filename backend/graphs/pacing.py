"""Keeps Python close behind the GPU, so that a cancel does not wait for a long queue of work."""

import time
from collections import deque

import torch

_LEAD_MILLISECONDS = 40.0  # enough to cover the sampler's own Python between two steps
_MAX_QUEUED = 64


class Pacer:
    """Lets `_LEAD_MILLISECONDS` of work queue up, or one piece if pieces are longer."""

    def __init__(self, device: torch.device) -> None:
        self.waited = 0.0  # seconds, in total
        self._device, self._on_gpu = device, device.type == "cuda"
        self._stream: torch.cuda.Stream | None = None
        self._queued: deque[torch.cuda.Event] = deque()
        self._finished: torch.cuda.Event | None = None
        self._longest = _LEAD_MILLISECONDS

    def begin_step(self) -> None:
        if self._on_gpu:  # asking for it costs as much as all else that is done for a block
            self._stream = torch.cuda.current_stream(self._device)

    def drain(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def keep_close(self) -> None:
        """Call it after the launch of a block or a replay."""
        if not self._on_gpu:
            return
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._queued.append(event)
        while len(self._queued) > min(max(_LEAD_MILLISECONDS // self._longest, 1), _MAX_QUEUED):
            oldest, started = self._queued.popleft(), time.perf_counter()
            oldest.synchronize()
            self.waited += time.perf_counter() - started
            if self._finished is not None:
                # A long piece counts at once, and fades as short ones follow.
                took = self._finished.elapsed_time(oldest)
                self._longest = max(took, min(self._longest, _LEAD_MILLISECONDS) * 0.8, 0.01)
            self._finished = oldest
