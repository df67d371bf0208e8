"""One model's CUDA graphs, for whole steps and for single blocks.

Work runs as it is until it has come often enough. Then it is captured just after a real call, and
the first replay of its kind is compared with that call's result.

Under cudaMallocAsync an allocation belongs to the capture that made it. So whatever outlives a
graph, such as its inputs and its result, is in tensors that were made before.
"""

import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.errors import ThreadBusy, is_out_of_memory, summary
from ..base.status import Replay, Status
from ..guards.provenance import Provenance
from ..host import Host
from ..torchutil import compare
from ..torchutil.arguments import Call
from .buffers import Buffers
from .capture import Capturer, Piece

_MOST_STEPS = 6  # whose graphs are kept; CFG, PAG and areas can need several in one run
_SHORT_RUN = 4  # steps; too few to pay for a capture, unless the shape comes back
_LONG_WAIT = 32  # calls, for work whose graph pays later


class Payoff(Enum):
    NOW = "it pays at once"
    LATER = "it pays once this shape has been in use for a while"
    NEVER = "the GPU is kept busy without it"
    UNKNOWN = "Python paused during the step"  # for a collection, most often


class Key(NamedTuple):
    kind: Hashable  # equal for calls that launch the same kernels, apart from their weights
    weights: Hashable = None  # their addresses


@dataclass(eq=False)
class Graph:
    """A row of CUDA graphs, with Python between them wherever the work was cut."""

    inputs: list[Tensor]
    output: Call
    pieces: list[Piece] = field(default_factory=list)
    #: Each is given the inputs of the call.
    between: list[Callable[[Sequence[Tensor]], None]] = field(default_factory=list)
    guards: Provenance | None = None  # the state that its Python read
    notes: Any = None  # whatever its work wants to know at a replay

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        for piece, python in zip(self.pieces, self.between, strict=False):
            piece.replay()
            python(inputs)
        self.pieces[-1].replay()
        results = [tensor.clone() for tensor in self.output.tensors]  # the next replay reuses them
        return self.output.with_tensors(results).rebuild()


class Work:
    """A pure function of some tensors, and of weights that stay in place."""

    name = "blocks"
    copies_result = True  # else `record` sets the graph's output

    def __init__(self, function: Callable[..., Any], share: float) -> None:
        """`share` is how much of the memory for one step's graphs it takes."""
        self.function, self.share = function, share

    def trial(self, inputs: Sequence[Tensor]) -> tuple[Any, Payoff]:
        """A real call, and whether a graph of it would pay."""
        return self.function(*inputs), Payoff.NOW

    def capturing(self) -> AbstractContextManager[object]:
        """Surrounds `prepare`, the capture and the first replay."""
        return nullcontext()

    def prepare(self, graph: Graph, buffers: Buffers, result: Any) -> Any:
        """Before the first capture of its kind. Returns what a replay must give."""
        return result

    def record(self, graph: Graph, buffers: Buffers, cut: Callable[[], None]) -> None:
        """Launches its kernels on the graph's own inputs, inside a capture."""
        copy_result(self.function(*graph.inputs), graph)

    def guards(self) -> Provenance | None:
        """What the latest `record` has read, even if it failed."""
        return None


def copy_result(result: Any, graph: Graph) -> None:
    for static, tensor in zip(graph.output.tensors, Call(result).tensors, strict=True):
        static.copy_(tensor)


class Outcome(NamedTuple):
    result: Any
    replay: Replay
    reason: str = ""
    replayed: bool = False  # else the work itself ran, even if it has a graph now


class _Refusal(NamedTuple):
    reason: str
    run: int | None  # it holds for this run only
    guards: Provenance | None = None  # it holds until this state changes


@dataclass
class _Kind:
    share: float
    buffers: Buffers
    graphs: dict[Hashable, Graph] = field(default_factory=dict)  # by weights
    calls: Counter[Hashable] = field(default_factory=Counter)
    wait: int = 1  # in a shape's first call the libraries make their plans, which no capture allows
    refusal: _Refusal | None = None
    bytes: int = 0  # that the driver took for the first graph


class GraphCache:
    """Graphs hold addresses and a structure, so their owner releases them when either changes."""

    def __init__(self, status: Status, capturer: Capturer) -> None:
        self._status, self._capturer = status, capturer
        self._kinds: OrderedDict[Hashable, _Kind] = OrderedDict()  # least recently used first
        #: The inputs and results of graphs. Only one is replayed at a time, so they are shared.
        self._statics = weakref.WeakValueDictionary[Hashable, Tensor]()
        self._run, self._replaying = 0, False
        self._refusal: _Refusal | None = None  # of all captures
        self.count = self.bytes = 0

    def begin_run(self) -> None:
        self._run += 1

    def release(self) -> None:
        self._drop(list(self._kinds))

    def find(self, key: Key) -> Graph | None:
        kind = self._kinds.get(key.kind)
        if kind is None or (graph := kind.graphs.get(key.weights)) is None:
            return None
        if graph.guards is not None and graph.guards.changed_state():
            self._drop([key.kind])
            return None
        self._kinds.move_to_end(key.kind)
        return graph

    def run(
        self,
        key: Key,
        work: Work,
        inputs: Sequence[Tensor],
        host: Host,
        blocker: Callable[[], str | None],
    ) -> Outcome:
        """`work.function(*inputs)`. After a real call, `blocker` may speak against a capture."""
        if self._replaying:  # a patch has called another block, which would overwrite our tensors
            return Outcome(work.function(*inputs), Replay.OFF, "a graph is being replayed")
        if (graph := self.find(key)) is not None:
            return Outcome(self._replay(graph, inputs), Replay.ON, replayed=True)
        kind = self._note_call(key, work)
        if reason := self._refused(kind, inputs):
            return Outcome(work.function(*inputs), Replay.OFF, reason)
        steps = host.jobs.planned_steps
        wait = max(kind.wait, _SHORT_RUN if steps and steps <= _SHORT_RUN else 1)
        if (calls := kind.calls[key.weights]) <= wait:
            reason = f"this shape has had {calls} of {wait + 1} steps"
            return Outcome(work.function(*inputs), Replay.WAITING, reason)

        result, payoff = work.trial(inputs)
        if reason := blocker() or (payoff.value if payoff is Payoff.NEVER else None):
            kind.refusal = _Refusal(reason, self._run)
            return Outcome(result, Replay.OFF, reason)
        if payoff is Payoff.LATER and kind.wait < _LONG_WAIT:
            kind.wait = _LONG_WAIT
            return Outcome(result, Replay.WAITING, payoff.value)
        if payoff is Payoff.UNKNOWN:
            return Outcome(result, Replay.WAITING, payoff.value)
        reason = self._try_capture(kind, key.weights, work, inputs, result, host)
        self._measure()
        return Outcome(result, Replay.OFF, reason) if reason else Outcome(result, Replay.ON)

    def _replay(self, graph: Graph, inputs: Sequence[Tensor]) -> Any:
        self._replaying = True
        try:
            return graph.replay(inputs)
        finally:
            self._replaying = False

    def _note_call(self, key: Key, work: Work) -> _Kind:
        if (kind := self._kinds.get(key.kind)) is None:
            kind = self._kinds[key.kind] = _Kind(work.share, Buffers(self._capturer.device))
        self._kinds.move_to_end(key.kind)
        is_new = key.weights not in kind.calls
        kind.calls[key.weights] += 1
        while is_new and sum(k.share * len(k.calls) for k in self._kinds.values()) > _MOST_STEPS:
            self._drop([next(iter(self._kinds))])
        return kind

    def _refused(self, kind: _Kind, inputs: Sequence[Tensor]) -> str | None:
        if any(tensor.device != self._capturer.device for tensor in inputs):
            return "an input is not on the GPU"
        for refusal in filter(None, (self._refusal, kind.refusal)):
            stale = refusal.guards is not None and refusal.guards.changed_state()
            if refusal.run in (None, self._run) and not stale:
                return refusal.reason
        return None

    def _try_capture(
        self,
        kind: _Kind,
        weights: Hashable,
        work: Work,
        inputs: Sequence[Tensor],
        result: Any,
        host: Host,
    ) -> str | None:
        """Why there is no graph, if there is none."""
        # Dynamic VRAM waits for the device when it evicts, which would void the capture.
        if not kind.graphs and not host.memory.find_room(host.memory.step_bytes):
            self._refusal = _Refusal("VRAM is short", self._run)
            return self._refusal.reason
        try:
            with work.capturing():
                kind.graphs[weights] = self._capture(kind, work, inputs, result, host)
            return None
        except Exception as error:
            reason = summary(error)
            self._status.say_once(
                f"{work.name} run without a CUDA graph: the capture failed ({reason})."
            )
            if is_out_of_memory(error) or isinstance(error, ThreadBusy):
                self._refusal = _Refusal(reason, self._run)
            else:
                kind.refusal = _Refusal(reason, None, work.guards())
        if not kind.graphs:
            kind.buffers = Buffers(self._capturer.device)
        return reason

    def _capture(
        self, kind: _Kind, work: Work, inputs: Sequence[Tensor], result: Any, host: Host
    ) -> Graph:
        output = Call(result if work.copies_result else None)
        statics = [self._static(*pair) for pair in enumerate([*inputs, *output.tensors])]
        graph = Graph(statics[: len(inputs)], output.with_tensors(statics[len(inputs) :]))
        if is_first := not kind.graphs:
            for static, tensor in zip(graph.inputs, inputs, strict=True):
                static.copy_(tensor)
            result = work.prepare(graph, kind.buffers, result)
        others = (other for k in self._kinds.values() for other in k.graphs.values())
        sibling = next((other.pieces[0] for other in others), None)
        graph.pieces = self._capturer.capture(
            lambda cut: work.record(graph, kind.buffers, cut), sibling
        )
        graph.guards = work.guards()
        if is_first:
            free = host.memory.free()
            compare.compare(self._replay(graph, inputs), result)
            kind.bytes = int(max(free - host.memory.free(), 0))
        return graph

    def _static(self, position: int, like: Tensor) -> Tensor:
        key = position, form_of_tensor(like), torch.is_inference_mode_enabled()
        if (static := self._statics.get(key)) is None:
            static = self._statics[key] = torch.empty_like(like)
        return static

    def _drop(self, kinds: Sequence[Hashable]) -> None:
        with self._capturer.dropping_graphs(any(self._kinds[kind].graphs for kind in kinds)):
            for kind in kinds:
                del self._kinds[kind]
        self._measure()

    def _measure(self) -> None:
        kinds = self._kinds.values()
        self.count = sum(len(kind.graphs) for kind in kinds)
        statics = sum(tensor.nbytes for tensor in self._statics.values()) if self.count else 0
        self.bytes = statics + sum(kind.bytes + kind.buffers.bytes for kind in kinds)


def form_of_tensor(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
