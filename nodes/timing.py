"""Times a model's calls without making the GPU wait, and keeps each kind's time beside eager's."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

_KINDS, _SAMPLES = 4, 9


def size_text(tensor: torch.Tensor) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, tensor.shape))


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


class _Series:
    """The last times of calls that ran in one way. The first is left out: it loads or compiles."""

    def __init__(self) -> None:
        self._way: Hashable = object()
        self._samples: deque[float] = deque(maxlen=_SAMPLES)

    def add(self, way: Hashable, milliseconds: float) -> None:
        if way == self._way:
            self._samples.append(milliseconds)
        else:
            self._way = way
            self._samples.clear()

    @property
    def median(self) -> float | None:
        return round(statistics.median(self._samples), 2) if self._samples else None


@dataclass
class _Kind:
    id: int = field(default_factory=itertools.count(1).__next__)
    origin: Any = None
    ours: _Series = field(default_factory=_Series)
    eager: _Series = field(default_factory=_Series)


class Times:
    """One model's latest kinds of call. One thread adds to it, and any may ask for an origin."""

    def __init__(self) -> None:
        self._kinds: dict[str, _Kind] = {}

    def add(self, what: str, way: Hashable, origin: Any, milliseconds: float) -> None:
        """`origin` says how to make such a call again."""
        kind = self._kinds.get(what) or _Kind()
        kind.origin = origin
        kind.ours.add(way, milliseconds)
        self._kinds = dict(itertools.islice(({what: kind} | self._kinds).items(), _KINDS))

    def add_eager(self, what: str, measurement: Hashable, milliseconds: float) -> None:
        if kind := self._kinds.get(what):
            kind.eager.add(measurement, milliseconds)

    def origin(self, row: int) -> Any:
        return next((kind.origin for kind in self._kinds.values() if kind.id == row), None)

    def rows(self) -> list[dict[str, Any]]:
        """Oldest first. A time that was not measured is None."""
        return [
            {
                "id": kind.id,
                "what": what,
                "milliseconds": kind.ours.median,
                "eager_milliseconds": kind.eager.median,
            }
            for what, kind in sorted(self._kinds.items(), key=lambda item: item[1].id)
        ]
