"""A compiled block as work for the graph cache, for steps that cannot be replayed whole.

It is cut at each callout. All that passes from one piece to the next lives in buffers of ours,
which blocks of one kind share.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor

from ..ops import callouts
from ..torchutil.arguments import Call
from .buffers import Buffers, Stop
from .cache import Graph, Work


class RegionWork(Work):
    copies_result = False

    def __init__(
        self, function: Callable[..., Any], share: float, scopes: Sequence[dict[str, Any]]
    ) -> None:
        """`scopes` are the globals of its compiled code, which must write to no input."""
        super().__init__(function, share)
        self._scopes = scopes

    def capturing(self) -> AbstractContextManager[object]:
        return callouts.rehearsing()

    def prepare(self, graph: Graph, buffers: Buffers, result: Any) -> Any:
        """An ordinary pass makes the buffers. Unlike the real call, it runs no patch."""
        with buffers.serving(self._scopes, lambda callout: _answer(callout, callout.arguments)):
            made = Call(self.function(*graph.inputs))
        expected = made.with_tensors([tensor.clone() for tensor in made.tensors]).rebuild()
        for tensor in made.tensors:
            tensor.zero_()
        return expected

    def record(self, graph: Graph, buffers: Buffers, cut: Callable[[], None]) -> None:
        def stop(callout: Stop) -> None:
            places = [_place_among(graph.inputs, tensor) for tensor in callout.arguments]
            graph.between.append(partial(_answer_in_replay, callout, places))
            cut()

        with buffers.serving(self._scopes, stop):
            graph.output = Call(self.function(*graph.inputs))


def _place_among(inputs: Sequence[Tensor], tensor: Tensor) -> int | None:
    return next((place for place, known in enumerate(inputs) if tensor.is_set_to(known)), None)


def _answer_in_replay(
    callout: Stop, places: Sequence[int | None], inputs: Sequence[Tensor]
) -> None:
    """A patch may keep what it is given, or write to the block's own input."""
    pairs = zip(callout.arguments, places, strict=True)
    _answer(callout, [x.clone() if place is None else inputs[place] for x, place in pairs])


def _answer(callout: Stop, arguments: list[Tensor]) -> None:
    results = callouts.call_out(callout.site, arguments, callout.numbers)
    for static, tensor in zip(callout.results, results, strict=True):
        static.copy_(tensor)
