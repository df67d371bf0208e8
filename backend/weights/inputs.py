"""Turns a block's weights into the inputs of its compiled code, and into its part of the key.

A weight that is unpacked, or left to the host, is no input. An operator finds it by its number when
the code runs, so that code serves every such format, mix of formats and LoRA. And no fp8 tensor
reaches Triton on a card without that type.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops import context
from ..ops.library import Holding, define
from ..torchutil.arguments import Layout, densify
from .formats import Hosted, Packed, Route, Weight, tensors_of

_current: ContextVar["Weights"] = ContextVar("warmstart_weights")
_ALIGNMENT = 16  # bytes; compiled kernels count on it


class Weights:
    """Worked out once for each set of tensors that the host lends."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.given = weights
        #: As a trace sees them.
        self.traced = [_as_traced(weight, number) for number, weight in enumerate(weights)]
        dense = [densify(tensor) for tensor in tensors_of(self.traced)]
        self.tensors = [tensor for tensor, _ in dense]
        self.layouts = [layout for _, layout in dense]
        self.lines = [f"{layout_text(layout)} {list(tensor.shape)}" for tensor, layout in dense]
        packed = {n: w for n, w in enumerate(self.traced) if isinstance(w, Packed)}
        self.lines += [f"{number}: {weight.describe()}" for number, weight in packed.items()]
        self.signature = "\n".join(self.lines)
        self._all_inputs = all(w is t for w, t in zip(weights, self.traced, strict=True))

    def active(self) -> AbstractContextManager[None]:
        """For as long as compiled code runs on them."""
        return nullcontext() if self._all_inputs else Holding(_current, self)


def layout_text(layout: Layout) -> str:
    return f"{layout.dtype} {layout.device} order {list(layout.order)}"


@dataclass(frozen=True, eq=False)
class _Numbered(Packed):
    number: int
    way: Route

    def dequantize(self, dtype: torch.dtype, kernels: Any = None) -> Tensor:
        raise NotImplementedError("its layer must be called")

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.way is Route.HOST:
            result: Tensor = HOST_LINEAR(x, bias, self.number, self.shape[0])
            return result
        like = torch.empty(0, dtype=x.dtype, device=x.device)
        return torch.nn.functional.linear(x, UNPACKED(like, self.number, self.shape), bias)


def _as_traced(weight: Weight, number: int) -> Weight:
    if not isinstance(weight, Packed) or weight.route is Route.TRACED:
        return weight
    return _Numbered(weight.shape, weight.dtype, number, weight.route)


def _find(number: int) -> Any:
    weight = _current.get().given[number]
    if isinstance(weight, Hosted) and (now := context.current.get()):
        now.host_calls += 1
    return weight


def _unpacked(like: Tensor, number: int, shape: Sequence[int]) -> Tensor:
    weight = _find(number)
    dense: Tensor = weight.dequantize(like.dtype, context.kernels_or_references(like.device))
    # Compiled code takes the result for its own, and may use its memory again.
    shared = any(dense.data_ptr() == tensor.data_ptr() for tensor in weight.tensors())
    return dense.clone() if shared or dense.data_ptr() % _ALIGNMENT else dense.contiguous()


def _host_linear(x: Tensor, bias: Tensor | None, number: int, width: int) -> Tensor:
    result: Tensor = _find(number).linear(x, bias)
    return result.to(x.dtype).contiguous()


UNPACKED = define(
    "unpacked(Tensor like, int number, int[] shape) -> Tensor",
    _unpacked,
    lambda like, _, shape: like.new_empty(shape),
)
HOST_LINEAR = define(
    "host_linear(Tensor x, Tensor? bias, int number, int width) -> Tensor",
    _host_linear,
    lambda x, _, __, width: x.new_empty(*x.shape[:-1], width),
)
