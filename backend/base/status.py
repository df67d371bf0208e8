"""Counters and per-model reports, written by the sampling thread and read by any other."""

import itertools
import logging
import threading
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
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
    "skipped_steps",
    "switches",
    "vae_calls",
    "vae_strips",
)
#: Why a block runs uncompiled while it waits for its code.
IN_BACKGROUND = "it is being compiled in the background"


class Word(str, Enum):
    """A state that JSON and messages show by its value."""

    __str__ = str.__str__


class State(Word):
    WAITING = "waiting"  # for its first step to end
    COMPILED = "compiled"
    PARTLY_COMPILED = "partly compiled"
    UNCOMPILED = "uncompiled"


class Replay(Word):
    """Whether a model's latest step had a CUDA graph."""

    UNTRIED = "not tried yet"
    ON = "on"
    BY_BLOCK = "by block"
    WAITING = "waiting"
    OFF = "off"


@dataclass(eq=False)
class ModelReport:
    """Fields are replaced, never changed in place, so a reader needs no lock."""

    name: str
    family: str
    device: str
    state: State = State.WAITING
    blocks: int = 0
    compiled_blocks: int = 0
    uncompiled: dict[str, int] = field(default_factory=dict)  # reason: blocks
    #: What compiled blocks call that is not compiled, and how many blocks call each.
    callouts: dict[str, int] = field(default_factory=dict)
    replay_state: Replay = Replay.UNTRIED
    replay: str = Replay.UNTRIED.value  # the same, with the reason
    graphs: int = 0
    graph_bytes: int = 0
    copy_bytes: int = 0
    pristine_bytes: int = 0
    streamed_bytes: int = 0  # of weights that are uploaded in each step
    fp8_layers: int = 0
    int8_layers: int = 0
    kind: str = "model"
    detail: str = ""  # one line more for the panel
    id: int = field(default_factory=itertools.count(1).__next__)
    title: str = ""  # what users call it; empty until a node has tried to speed it up
    file: str = ""
    times: list[dict[str, Any]] = field(default_factory=list)  # see `timing.Times.rows`

    def note_replay(self, state: Replay, reason: str = "") -> None:
        self.replay_state, self.replay = state, f"{state}: {reason}" if reason else state.value


class Status:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counters = Counter(dict.fromkeys(COUNTERS, 0))
        self._compiles: deque[dict[str, Any]] = deque(maxlen=100)
        self._messages: deque[str] = deque(maxlen=100)
        #: Figures of the latest run that had a level. It is replaced, never changed.
        self.approximation: dict[str, Any] | None = None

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

    def note_skipped(self, report: ModelReport, reason: str) -> None:
        """A whole step ran as it would without us."""
        report.state, report.compiled_blocks = State.UNCOMPILED, 0
        report.uncompiled, report.callouts = {reason: report.blocks}, {}
        report.note_replay(Replay.OFF, reason)
        self.count({"eager_calls": 1})
        self.say_once(f"{report.name} runs uncompiled: {reason}.")

    def note_blocks(
        self,
        report: ModelReport,
        outcomes: Collection[str | None],
        narrowed: Mapping[str, int],
        callouts: Iterable[Iterable[str]] = (),
    ) -> None:
        """Each of a step's blocks has None, or the reason why it ran uncompiled.

        `narrowed` counts the layers that ran at each precision other than their own.
        `callouts` has, for each block that ran compiled, the names of those that it called.
        """
        report.callouts = dict(Counter(itertools.chain.from_iterable(callouts)))
        reasons = Counter(filter(None, outcomes))
        report.blocks, report.uncompiled = len(outcomes), dict(reasons)
        report.compiled_blocks = report.blocks - reasons.total()
        some = State.PARTLY_COMPILED if report.compiled_blocks else State.UNCOMPILED
        report.state = some if reasons else State.COMPILED
        report.fp8_layers, report.int8_layers = narrowed.get("fp8", 0), narrowed.get("int8", 0)
        report.detail = ", ".join(f"{n} layers in {name}" for name, n in narrowed.items() if n)
        for reason, count in reasons.items():
            self.say_once(
                f"{count} of {report.blocks} blocks of {report.name} run uncompiled: {reason}.",
                logging.INFO if reason == IN_BACKGROUND else logging.WARNING,
            )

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
                "approximation": self.approximation,
            }
