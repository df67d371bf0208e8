"""Captures a range of blocks as one graph, which is cut at each callout.

All that passes from one piece to the next lives in buffers of ours, which blocks of a kind share.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..torchutil import compare
from ..torchutil.arguments import Call, Form
from .buffers import Buffers, Stop
from .cache import Graph, GraphCache, Shape
from .drafts import Draft, Launch, Member, Place, Wire
from .statics import Output

_ANSWER = 0.25  # of every callout in a check, for which no patch may run


class Cut(NamedTuple):
    stop: Stop
    #: For each argument, which of the member's inputs it is, if it is one.
    inputs: list[int | None]


@dataclass(eq=False)
class RangeGraph(Graph):
    members: list[Member]
    given: dict[int, Place]
    forms: list[Form]
    values: list[Tensor]
    outputs: dict[int, Output]  # by value
    cuts: list[list[Cut]]  # by member
    #: For each piece, the members whose weights it may read.
    readers: list[Sequence[int]]
    #: A patch can have the cache released while a replay has pieces to go.
    buffers: list[Buffers] = field(default_factory=list)

    def view(self, wire: Wire) -> Tensor:
        return self.values[wire.value].as_strided(*wire.form[:2], wire.offset)


def capture(cache: GraphCache, shape: Shape, draft: Draft, given: dict[int, Tensor]) -> RangeGraph:
    """Code that no range has held yet is checked, on `given`."""
    graph = RangeGraph([], draft.members, draft.given, draft.forms, [], {}, [], [])
    positions = {value: position for position, value in enumerate(draft.given)}
    for value, form in enumerate(draft.forms):
        if value in positions:
            graph.values.append(cache.statics.at(positions[value], form).copy_(given[value]))
        else:
            output = graph.outputs[value] = cache.statics.output(form, graph.outputs.values())
            graph.values.append(output.target)
    for number, it in enumerate(draft.launches):
        if it.scopes and it.kind not in shape.buffers:  # an ordinary pass makes them
            buffers: dict[Hashable, Buffers] = {it.kind: Buffers(cache.device)}
            _launch(graph, number, it, buffers, lambda _, __, stop: _answer(stop, []))
            shape.buffers |= buffers
    graph.buffers = [shape.buffers[it.kind] for it in draft.launches if it.scopes]
    new = {it.kind[0] for it in draft.launches} - cache.checked
    launch = partial(_launch_all, graph, draft, shape.buffers)
    expected = _rehearse(graph, launch) if new else None
    graph.pieces = cache.capture(partial(_record, graph, launch))
    if expected is not None:
        compare.compare(_replay_without_patches(graph), expected)
        cache.checked |= new
    return graph


_AtStop = Callable[[int, list[Tensor], Stop], None]  # is given the member and its inputs too


def _launch_all(
    graph: RangeGraph, draft: Draft, buffers: dict[Hashable, Buffers], at_stop: _AtStop
) -> None:
    for number, launch in enumerate(draft.launches):
        _launch(graph, number, launch, buffers, at_stop)


def _launch(
    graph: RangeGraph,
    number: int,
    launch: Launch,
    buffers: dict[Hashable, Buffers],
    at_stop: _AtStop,
) -> None:
    """What it allocates goes when it returns, and so before the next member's cut."""
    member = graph.members[number]
    inputs = [graph.view(wire) for wire in member.wires]
    for index, value in member.written.items():
        inputs[index] = graph.values[value].copy_(inputs[index])
    if launch.scopes:
        with buffers[member.kind].serving(launch.scopes, partial(at_stop, number, inputs)):
            result = launch.function(*inputs)
    else:
        result = launch.function(*inputs)
    for tensor, value in zip(Call(result).tensors, member.results, strict=True):
        if value >= 0:
            graph.values[value].copy_(tensor)


def _rehearse(graph: RangeGraph, launch: Callable[[_AtStop], None]) -> list[Tensor]:
    """An ordinary pass. Returns all that a replay must repeat."""
    seen: list[Tensor] = []
    launch(lambda _, __, stop: _answer(stop, seen))
    for output in graph.outputs.values():
        seen.append(output.target.clone())
        output.target.zero_()
    return seen


def _record(graph: RangeGraph, launch: Callable[[_AtStop], None], cut: Callable[[], None]) -> None:
    graph.cuts, begun = [[] for _ in graph.members], [0]

    def at_stop(number: int, inputs: list[Tensor], stop: Stop) -> None:
        own = {n: x for n, x in enumerate(inputs) if n not in graph.members[number].written}
        places = [next((n for n in own if x.is_set_to(own[n])), None) for x in stop.arguments]
        graph.cuts[number].append(Cut(stop, places))
        begun.append(number + 1)
        cut()

    launch(at_stop)
    graph.readers = list(map(range, begun, [*begun[1:], len(graph.members)]))


def _replay_without_patches(graph: RangeGraph) -> list[Tensor]:
    seen: list[Tensor] = []
    graph.pieces[0].replay()
    cuts = (cut for own in graph.cuts for cut in own)
    for cut, piece in zip(cuts, graph.pieces[1:], strict=True):
        _answer(cut.stop, seen)
        piece.replay()
    return seen + [output.target for output in graph.outputs.values()]


def _answer(stop: Stop, seen: list[Tensor]) -> None:
    seen += [argument.clone() for argument in stop.arguments]
    for result in stop.results:
        result.fill_(_ANSWER)
