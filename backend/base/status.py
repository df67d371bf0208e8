"""Counters and per-model reports, written by the sampling thread and read by any other."""

import itertools
import logging
import threading
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger("warmstart")

COUNTERS = (
    "compiles",
    "cache_loads",
    "compiled_calls",
    "eager_calls",
    "callouts",
    "traces",
    "kernel_calls",
    "captures",
    "replays",
    "block_replays",
    "switches",
    "vae_calls",
    "vae_strips",
)
#: Why a block runs uncompiled while it waits for its code.
IN_BACKGROUND = "it is being compiled in the background"


@dataclass(eq=False)
class ModelReport:
    """Fields are replaced, never changed in place, so a reader needs no lock."""

    name: str
    family: str
    device: str
    state: str = "waiting"
    blocks: int = 0
    compiled_blocks: int = 0
    uncompiled: dict[str, int] = field(default_factory=dict)  # reason: blocks
    replay: str = "not tried yet"
    graphs: int = 0
    graph_bytes: int = 0
    copy_bytes: int = 0
    pristine_bytes: int = 0
    fp8_layers: int = 0
    kind: str = "model"
    detail: str = ""  # one line more for the panel
    id: int = field(default_factory=itertools.count(1).__next__)
    title: str = ""  # what users call it; empty until a node has tried to speed it up
    file: str = ""
    times: list[dict[str, Any]] = field(default_factory=list)  # see `timing.Times.rows`


class Status:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counters = Counter(dict.fromkeys(COUNTERS, 0))
        self._compiles: deque[dict[str, Any]] = deque(maxlen=100)
        self._messages: deque[str] = deque(maxlen=100)

    def count(self, counts: Mapping[str, int]) -> None:
        with self._lock:
            self._counters.update(counts)

    def note_compile(
        self, region: str, cause: str, seconds: float, model: int | None = None
    ) -> None:
        record = {"region": region, "cause": cause, "seconds": round(seconds, 1), "model": model}
        with self._lock:
            self._counters["compiles"] += 1
            self._compiles.append(record)
        log.info("Warmstart: compiled %s in %.0f s (%s).", region, seconds, cause)

    def say_once(self, message: str, level: int = logging.WARNING) -> None:
        if self.note(message):
            log.log(level, "Warmstart: %s", message)

    def note(self, message: str) -> bool:
        """Adds a message to the status. False if it was there."""
        with self._lock:
            if new := message not in self._messages:
                self._messages.append(message)
        return new

    def snapshot(self) -> dict[str, Any]:
        with self._lock:
            return {
                "counters": dict(self._counters),
                "compiles": list(self._compiles),
                "messages": list(self._messages),
            }
