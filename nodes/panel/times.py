"""Keeps the times of a model's calls, each kind beside its time without Warmstart."""

import itertools
import statistics
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

_KINDS, _SAMPLES = 4, 9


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
