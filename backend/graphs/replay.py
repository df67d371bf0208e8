"""One replay of a range. It runs ahead of the model, whose own loop still calls every block.

When a block's turn comes, its result is there already. It is handed out only if the block is the
one that was expected, and has the very inputs and weights that the graph read, with no write since.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from torch import Tensor

from ..base.errors import Unsupported
from ..ops import callouts
from ..torchutil.arguments import fill
from ..torchutil.writes import Unwritten
from .drafts import Launch, Member
from .range_graph import Cut, RangeGraph
from .statics import Statics


class WeightWatch(Protocol):
    """Over the weights of one unit."""

    identity: Hashable  # where they are
    sees_writes: bool

    def changed(self) -> bool: ...


#: Brings a unit's weights up to date, given its number. None if they are not held in place.
WatchWeights = Callable[[int], WeightWatch | None]


class RangeReplay:
    def __init__(self, graph: RangeGraph, statics: Statics, watch: WatchWeights) -> None:
        self._graph, self._statics, self._watch = graph, statics, watch
        self._turn = self._piece = 0
        self._weights: list[WeightWatch] = []  # by member
        #: By value: the tensor that the model has for it, and where it begins in its storage.
        self._shown: dict[int, tuple[Unwritten, int]] = {}

    @property
    def expected(self) -> Member | None:
        members = self._graph.members
        return members[self._turn] if self._turn < len(members) else None

    def begin(self, given: dict[int, Tensor]) -> bool:
        """False if the weights are not the graph's any more."""
        if not self._watch_readers():
            return False
        for value, tensor in given.items():
            self._graph.values[value].copy_(tensor)
            if len(self._graph.members) > 1 or self._graph.cuts[0]:
                self._show(value, tensor)
        self._graph.pieces[0].replay()
        return True

    def fits(self, launch: Launch, inputs: Sequence[Tensor]) -> bool:
        member, weights = self._graph.members[self._turn], self._weights[self._turn]
        if launch.site != member.site or launch.kind != member.kind:
            return False
        for tensor, (value, offset, _) in zip(inputs, member.wires, strict=True):
            mark, start = self._shown[value]
            if not mark.holds_for(tensor) or tensor.storage_offset() != start + offset:
                return False
        return weights.sees_writes and not weights.changed()

    def take_turn(self, inputs: Sequence[Tensor]) -> Any:
        """The expected member's result. `Unsupported` leaves its inputs as they were."""
        graph, member = self._graph, self._graph.members[self._turn]
        for cut in graph.cuts[self._turn]:
            self._call_out(cut, member, inputs)
            self._piece += 1
            has_moved = self._weights[self._turn].changed() and not self._fresh(member)
            if has_moved or not self._watch_readers():
                raise Unsupported("other code moved weights in the middle of a step")
            graph.pieces[self._piece].replay()
        self._turn += 1
        results = [inputs[~v] if v < 0 else self._hand_out(v, member) for v in member.results]
        for index, value in member.written.items():
            inputs[index].copy_(graph.values[value])
        return fill(member.template, results)

    def _watch_readers(self) -> bool:
        for number in self._graph.readers[self._piece]:
            if (weights := self._fresh(self._graph.members[number])) is None:
                return False
            self._weights.append(weights)
        return True

    def _fresh(self, member: Member) -> WeightWatch | None:
        """None unless its weights are where the graph reads them."""
        weights = self._watch(member.site[0])
        return weights if weights is not None and weights.identity == member.weights else None

    def _call_out(self, cut: Cut, member: Member, inputs: Sequence[Tensor]) -> None:
        """A patch may keep what it is given, or write to the block's own input."""
        stop = cut.stop
        pairs = zip(stop.arguments, cut.inputs, strict=True)
        arguments = [x.clone() if index is None else inputs[index] for x, index in pairs]
        results = callouts.call_out(stop.site, arguments, stop.numbers)
        for static, tensor in zip(stop.results, results, strict=True):
            static.copy_(tensor)
        for index in cut.inputs:
            if index is not None:
                wire = member.wires[index]
                if not self._shown[wire.value][0].holds_for(inputs[index]):
                    self._graph.view(wire).copy_(inputs[index])

    def _hand_out(self, value: int, member: Member) -> Tensor:
        output = self._graph.outputs[value]
        tensor = (
            output.copy() if member.site in self._statics.kept else output.hand_out(member.site)
        )
        if self._turn < len(self._graph.members):
            self._show(value, tensor)
        return tensor

    def _show(self, value: int, tensor: Tensor) -> None:
        self._shown[value] = Unwritten(tensor), int(tensor.storage_offset())
