"""Times a model's calls without making the GPU wait."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch


class Stopwatch:
    """On a GPU a mark is an event in the stream, and is read once the GPU has passed it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._laps: deque[tuple[Any, Any, Callable[[float], None]]] = deque()

    def mark(self) -> Any:
        """None if this call cannot be timed truly."""
        if self._device.type == "cpu":
            return time.perf_counter()
        if self._device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def lap(self, start: Any, note: Callable[[float], None]) -> None:
        """`note` gets the milliseconds since the mark `start`, now or in a later call."""
        if isinstance(start, float):
            note((self.mark() - start) * 1000)
            return
        self._laps.append((start, self.mark(), note))
        self._collect()

    def close(self) -> None:
        """The one wait of a run, for a result that its caller is about to wait for anyway."""
        if self._laps:
            with suppress(RuntimeError):  # a failed job has its own error to tell
                self._laps[-1][1].synchronize()
                self._collect()

    def _collect(self) -> None:
        while self._laps and self._laps[0][1].query():
            start, end, note = self._laps.popleft()
            note(start.elapsed_time(end))
