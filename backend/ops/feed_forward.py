"""Two int8 layers with an activation between them, on a long video's tokens a piece at a time.

What lies between them is the largest tensor of a block. No token's result depends on another's.
"""

from collections.abc import Sequence
from math import ceil
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels.quantised.rounding import Rows, RowStep
from . import int8
from .library import define

_MOST_HIDDEN = 2**29  # bytes at a time, which still keep any GPU busy


class FeedForward(NamedTuple):
    first: int8.Layers
    step: RowStep
    #: Which of the first layers' results, or of one's equal parts, are the gate and its factor.
    order: Sequence[int]
    last: int8.Layers

    def hidden(self, results: Sequence[Tensor]) -> Rows:
        parts = results if len(results) > 1 else results[0].chunk(len(self.order), -1)
        gate, *factor = (parts[index] for index in self.order)
        return Rows(gate, self.step, factor[0] if factor else None)

    def of(self, rows: Rows) -> list[Tensor]:
        return int8.products_of(self.hidden(int8.products_of(rows, self.first)), self.last)


def arguments_of(*arguments: Any) -> tuple[Rows, FeedForward]:
    """Those of `OPERATOR`."""
    (rows, first), (step, order, *last) = int8.arguments_of(*arguments[:-6]), arguments[-6:]
    return rows, FeedForward(first, RowStep(step), order, int8.Layers(*last))


def _in_pieces(*arguments: Any) -> list[Tensor]:
    rows, layers = arguments_of(*arguments)
    hidden = rows.x.nbytes // rows.x.shape[-1] * sum(map(len, layers.first.weights))
    if hidden <= _MOST_HIDDEN:
        return layers.of(rows)
    results, tokens = int8.empty_products(rows, layers.last), rows.x.shape[-2]
    length = ceil(tokens / ceil(hidden / _MOST_HIDDEN))
    for start in range(0, tokens, length):
        span = ..., slice(start, start + length), slice(None)
        for result, piece in zip(results, layers.of(rows._replace(x=rows.x[span])), strict=True):
            result[span] = piece
        del piece
    return results


def _results_like(*arguments: Any) -> list[Tensor]:
    rows, layers = arguments_of(*arguments)
    return int8.empty_products(rows, layers.last)


#: It takes the arguments of `int8.FUSED` for the first layers, which have no `factor` or `before`.
OPERATOR = define(
    f"int8_feed_forward({int8.FUSED_ARGUMENTS}, str activation, int[] order, "
    "Tensor[] last_weights, Tensor[] last_scales, Tensor[] last_biases, int last_group) "
    "-> Tensor[]",
    _in_pieces,
    _results_like,
)
