"""One model's CUDA graphs, by the shape of the step: one for the whole step, or one for each range.

A shape runs as it is until it has come often enough. Then one step is timed, and graphs are made
only if launches take its time, as they then do for any smaller shape. The first replay is compared
with a real call.

Under cudaMallocAsync an allocation belongs to the capture that made it. So whatever outlives a
graph, such as its inputs and its result, is in tensors that were made before.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..base.errors import ThreadBusy, is_out_of_memory, summary
from ..base.status import Replay, Status
from ..guards.provenance import Provenance
from ..host import Host
from .buffers import Buffers
from .capture import Capturer, Piece, Recording
from .payoff import Payoff
from .statics import Statics

# Graphs are kept for this many shapes, since CFG, PAG and areas can need several in one run. People
# come back to sizes and prompt lengths, so more are kept while they take little memory.
_FEW_SHAPES, _MOST_SHAPES, _LITTLE_MEMORY = 6, 64, 2 * 2**30
# Steps. So few do not pay for a capture, unless the shape comes back. Ranges save less a step.
_SHORT_RUN, _SHORT_RUN_BY_RANGES = 4, 6
_LONG_WAIT = 32  # steps, for a graph that pays later


@dataclass(eq=False)
class Graph:
    pieces: list[Piece]  # other code's Python runs between two of them


class Outcome(NamedTuple):
    replay: Replay
    reason: str = ""


class _Refusal(NamedTuple):
    reason: str
    run: int | None  # it holds for this run only
    guards: Sequence[Provenance] = ()  # it holds until this state changes


class Size(NamedTuple):
    is_whole: bool  # its step would be one graph
    elements: int  # of its inputs


@dataclass(eq=False)
class Shape:
    """What is known of the steps that have one form of arguments."""

    size: Size
    graphs: dict[Hashable, Any] = field(default_factory=dict)
    steps: int = 0
    wait: int = 1  # in a shape's first step the libraries make their plans, which no capture allows
    pays: bool = False
    refusal: _Refusal | None = None
    #: The rest is for `Ranges`. Drafts refer to weights, and so go when the run ends.
    drafts: dict[Hashable, Any] = field(default_factory=dict)
    captures: Counter[Hashable] = field(default_factory=Counter)  # of each range, in this run
    breaks: set[Hashable] = field(default_factory=set)  # the sites at which a range must begin
    buffers: dict[Hashable, Buffers] = field(default_factory=dict)  # by kind


class GraphCache:
    """Graphs hold addresses and a structure, so their owner releases them when either changes."""

    def __init__(self, status: Status, capturer: Capturer) -> None:
        self._status, self._capturer = status, capturer
        self.device, self.statics = capturer.device, Statics()
        self._shapes: OrderedDict[Hashable, Shape] = OrderedDict()  # least recently used first
        self._run = 0
        self._largest_paid = Counter[bool]()  # elements, by `Size.is_whole`
        self._refusal: _Refusal | None = None  # of all captures
        self.checked: set[Hashable] = set()  # the code whose replay in a range was compared
        self.count = self.bytes = 0
        self._driver_bytes = 0  # the graphs' working memory, which they share

    def begin_run(self) -> None:
        self._run += 1

    def end_run(self) -> None:
        for shape in self._shapes.values():
            shape.drafts.clear()
            shape.captures.clear()

    def release(self) -> None:
        self._forget(list(self._shapes))

    def find(self, key: Hashable) -> Shape | None:
        if (shape := self._shapes.get(key)) is not None:
            self._shapes.move_to_end(key)
        return shape

    def count_step(self, key: Hashable, size: Size) -> Shape:
        shape = self.find(key) or self._shapes.setdefault(key, Shape(size))
        shape.steps += 1
        if 0 < size.elements <= self._largest_paid[size.is_whole]:
            shape.pays, shape.wait = True, 0
        if len(self._shapes) > _MOST_SHAPES:
            self._forget([next(iter(self._shapes))])
        return shape

    def hindrance(self, shape: Shape, host: Host) -> Outcome | None:
        """Why this step is neither timed nor captured, if so."""
        for refusal in filter(None, (self._refusal, shape.refusal)):
            if refusal.run in (None, self._run) and not any_changed(refusal.guards):
                return Outcome(Replay.OFF, refusal.reason)
        planned = host.jobs.planned_steps
        short = _SHORT_RUN if shape.size.is_whole else _SHORT_RUN_BY_RANGES
        wait = max(shape.wait, short if planned and planned <= short else 0)
        if shape.steps <= wait:
            return Outcome(Replay.WAITING, f"this shape has had {shape.steps} of {wait + 1} steps")
        return None

    def weigh(self, shape: Shape, payoff: Payoff | None, blocker: str | None) -> Outcome | None:
        """After a real step, timed or not: why it gets no graph now, if so."""
        if reason := blocker or (payoff.value if payoff is Payoff.NEVER else None):
            shape.refusal = _Refusal(reason, self._run)
            return Outcome(Replay.OFF, reason)
        if payoff is Payoff.LATER and shape.wait < _LONG_WAIT:
            shape.wait = _LONG_WAIT
            return Outcome(Replay.WAITING, payoff.value)
        if payoff is Payoff.UNKNOWN:
            return Outcome(Replay.WAITING, payoff.value)
        shape.pays = True
        if payoff is Payoff.NOW:
            self._largest_paid |= Counter({shape.size.is_whole: shape.size.elements})
        return None

    def add(
        self,
        shape: Shape,
        name: Hashable,
        make: Callable[[], Graph],
        host: Host,
        *,
        what: str,
        guards: Callable[[], Sequence[Provenance]] = tuple,
    ) -> Outcome:
        """`guards` are what `make` has read, even if it failed. They end its refusal."""
        host.allocations.end()
        if not shape.graphs:
            self._make_way()
            # Dynamic VRAM waits for the device when it evicts, which would void the capture.
            if not host.memory.find_room(host.memory.step_bytes):
                self._refusal = _Refusal("VRAM is short", self._run)
                return Outcome(Replay.OFF, self._refusal.reason)
        try:
            shape.graphs[name] = make()
            outcome = Outcome(Replay.ON)
        except Exception as error:
            outcome = Outcome(Replay.OFF, reason := summary(error))
            self._status.say_once(
                f"{what} run without a CUDA graph: the capture failed ({reason})."
            )
            if is_out_of_memory(error) or isinstance(error, ThreadBusy):
                self._refusal = _Refusal(reason, self._run)
            else:
                shape.refusal = _Refusal(reason, None, guards())
        self._measure()
        return outcome

    def capture(self, recording: Recording) -> list[Piece]:
        """All graphs share their working memory, since only one runs at a time."""
        others = (graph for shape in self._shapes.values() for graph in shape.graphs.values())
        return self._capturer.capture(recording, next((g.pieces[0] for g in others), None))

    def takes_memory(self, shape: Shape) -> bool:
        """Whether its graphs will need more working memory than the others have."""
        sizes = (other.size for other in self._shapes.values() if other.graphs)
        return all(size.elements < shape.size.elements for size in sizes)

    @contextmanager
    def counting_memory(self, host: Host) -> Iterator[None]:
        """Around a capture and its first replay, at which the driver takes its share."""
        before = host.memory.free() + self._own_bytes()
        yield
        self._driver_bytes += int(max(before - host.memory.free() - self._own_bytes(), 0))
        self._measure()

    def drop(self, shape: Shape, name: Hashable) -> None:
        with self._capturer.dropping_graphs(name in shape.graphs):
            shape.graphs.pop(name, None)
        self._measure()

    def _make_way(self) -> None:
        for key in [key for key, shape in self._shapes.items() if shape.graphs][: 1 - _FEW_SHAPES]:
            if self.bytes > _LITTLE_MEMORY:
                self._forget([key])

    def _forget(self, keys: Sequence[Hashable]) -> None:
        with self._capturer.dropping_graphs(any(self._shapes[key].graphs for key in keys)):
            for key in keys:
                shape = self._shapes.pop(key)  # the step under way may still refer to it
                for table in (shape.graphs, shape.drafts, shape.buffers):
                    table.clear()
        self._measure()

    def _measure(self) -> None:
        for shape in self._shapes.values():
            if not shape.graphs:
                shape.buffers.clear()
        self.count = sum(len(shape.graphs) for shape in self._shapes.values())
        self._driver_bytes *= bool(self.count)
        self.bytes = self._driver_bytes + self._own_bytes() if self.count else 0

    def _own_bytes(self) -> int:
        buffers = (it for shape in self._shapes.values() for it in shape.buffers.values())
        return self.statics.bytes + sum(it.bytes for it in buffers)


def any_changed(guards: Sequence[Provenance]) -> bool:
    return any(provenance.changed_state() for provenance in guards)
