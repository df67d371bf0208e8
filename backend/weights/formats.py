"""A linear layer's weight as plain tensors, with the arithmetic that belongs to them.

Wherever a list holds a block's weights, each is a plain tensor or one of these.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import Kernels, references
from ..kernels.quantised import rounding
from ..kernels.quantised.gguf_blocks import BlockType
from ..ops import fp8, int8


class Route(Enum):
    """How compiled code multiplies by a weight."""

    TRACED = auto()  # its `linear` is traced, and its tensors are inputs
    UNPACKED = auto()  # by its dense form, which an operator makes just before. Any format will do.
    HOST = auto()  # an operator calls its `linear`


@dataclass(frozen=True, eq=False)
class Packed:
    """`shape` and `dtype` are those of the dense matrix that it stands for."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def route(self) -> Route:
        return Route.UNPACKED

    @property
    def rounds_input(self) -> bool:
        """Then a last bit before the layer can make a far larger difference behind it."""
        return False

    @property
    def capturable(self) -> bool:
        return True

    def dequantize(self, dtype: torch.dtype, kernels: Kernels | None = None) -> Tensor:
        """The dense matrix. Without `kernels` it is the reference, in plain PyTorch."""
        raise NotImplementedError

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.dequantize(x.dtype), bias)

    @property
    def device(self) -> torch.device:
        return self.tensors()[0].device

    def tensors(self) -> list[Tensor]:
        return [value for _, value in self._fields() if isinstance(value, Tensor)]

    def with_tensors(self, tensors: Iterator[Any]) -> "Packed":
        """Takes as many as it has."""
        changes: dict[str, Any] = {
            name: next(tensors) for name, value in self._fields() if isinstance(value, Tensor)
        }
        return replace(self, **changes)

    def describe(self) -> str:
        """All that decides what it computes from its tensors."""
        settings = (
            f"{name}={list(value.shape) if isinstance(value, Tensor) else value}"
            for name, value in self._fields()
            if not callable(value)
        )
        return f"{type(self).__name__}({', '.join(settings)})"

    def _fields(self) -> list[tuple[str, Any]]:
        return [(field.name, getattr(self, field.name)) for field in fields(self)]


Weight = Tensor | Packed
Change = Callable[[Tensor], Tensor]  # a patch; it may write to the dense weight that it is given


@dataclass(frozen=True, eq=False)
class Dense(Packed):
    """A plain matrix in the place of a packed one. It shares the code of all that are unpacked."""

    data: Tensor

    def dequantize(self, dtype: torch.dtype, kernels: Kernels | None = None) -> Tensor:
        return self.data.to(dtype)


@dataclass(frozen=True, eq=False)
class Fp8(Packed):
    """With one scale, or a column of them. The product is in fp8 if the input is `rounded`."""

    data: Tensor
    scale: Tensor
    rounded: bool
    input_scale: Tensor | None = None  # without one, each token gets its own

    @property
    def route(self) -> Route:
        return Route.TRACED if self.rounded else Route.UNPACKED

    @property
    def rounds_input(self) -> bool:
        return self.rounded

    def dequantize(self, dtype: torch.dtype, kernels: Kernels | None = None) -> Tensor:
        if self.scale.numel() > 1:
            return self.data.to(dtype).mul_(self.scale)  # which multiplies in the scale's type
        return (kernels or references()).widen(self.data, self.scale, dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not self.rounded:
            return super().linear(x, bias)
        result: Tensor = fp8.LINEAR(x, self.data, self.scale, bias, self.input_scale)
        return result


@dataclass(frozen=True, eq=False)
class Fp8ByCall(Fp8):
    """With one scale. All tokens of a call share one too, which their largest value decides."""

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        scale = x.abs().amax() / torch.finfo(self.data.dtype).max  # in x's type, as torchao has it
        scale = scale.float().clamp_min(torch.finfo(torch.float32).tiny)
        result: Tensor = fp8.LINEAR(x, self.data, self.scale, bias, scale)
        return result


@dataclass(frozen=True, eq=False)
class Int8(Packed):
    """With one scale, or a column of them. With a `group`, its rows are stored rotated (ConvRot).

    The product is in int8 if the input is `rounded`, and each token then gets a scale.
    """

    data: Tensor
    scale: Tensor
    group: int
    rounded: bool

    @property
    def route(self) -> Route:
        return Route.TRACED

    @property
    def rounds_input(self) -> bool:
        return self.rounded

    def dequantize(self, dtype: torch.dtype, kernels: Kernels | None = None) -> Tensor:
        return rounding.rotated(self._scaled(torch.float32), self.group).to(dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not self.rounded:
            return F.linear(rounding.rotated(x, self.group), self._scaled(x.dtype), bias)
        result: Tensor = int8.LINEAR(x, self.data, self.scale, bias, self.group)
        return result

    def _scaled(self, dtype: torch.dtype) -> Tensor:
        return (self.data * self.scale.float().reshape(-1, 1)).to(dtype)


@dataclass(frozen=True, eq=False)
class Gguf(Packed):
    """Rows of blocks, unpacked in `work`. A LoRA cannot be merged into them, so it stays beside."""

    data: Tensor
    kind: BlockType
    work: torch.dtype
    up: Tensor | None = None
    down: Tensor | None = None

    def dequantize(self, dtype: torch.dtype, kernels: Kernels | None = None) -> Tensor:
        factors = [None if part is None else part.to(dtype) for part in (self.up, self.down)]
        return (kernels or references()).unpack(self.data, self.kind, self.work, *factors, dtype)


@dataclass(frozen=True, eq=False)
class Patched(Packed):
    """A narrow weight with its patches beside it, which are added wherever it is widened.

    Given their bytes, `read` makes a function for each. A plain `base` is widened before
    compiled code runs, like all plain fp8.
    """

    base: Weight
    patches: Tensor
    read: Callable[[Tensor], Sequence[Change]]

    def dequantize(self, dtype: torch.dtype, kernels: Kernels | None = None) -> Tensor:
        base = self.base
        dense = (
            fp8.widened(base, dtype)
            if isinstance(base, Tensor)
            else base.dequantize(dtype, kernels)
        )
        for change in self._changes:
            dense = change(dense)
        return dense

    def tensors(self) -> list[Tensor]:
        return [*tensors_of([self.base]), self.patches]

    def with_tensors(self, tensors: Iterator[Any]) -> Packed:
        return replace(self, base=rebuilt([self.base], tensors)[0], patches=next(tensors))

    @cached_property
    def _changes(self) -> Sequence[Change]:
        return self.read(self.patches)


@dataclass(frozen=True, eq=False)
class Hosted(Packed):
    """A layout that only the host knows. It has a way to `multiply`, or else to `unpack`.

    Both are given `parts`, or copies of them. With no parts, the host fetches the weight itself.
    """

    label: str  # changes with whatever its functions do
    parts: tuple[Tensor, ...] = ()
    multiply: Callable[[Sequence[Tensor], Tensor, Tensor | None], Tensor] | None = None
    unpack: Callable[[Sequence[Tensor], torch.dtype], Tensor] | None = None
    only_launches: bool = False  # its function is known to upload, allocate and wait for nothing

    @property
    def capturable(self) -> bool:
        return self.only_launches

    @property
    def route(self) -> Route:
        return Route.HOST if self.unpack is None else Route.UNPACKED

    @property
    def rounds_input(self) -> bool:
        return self.unpack is None  # for all that is known

    def dequantize(self, dtype: torch.dtype, kernels: Kernels | None = None) -> Tensor:
        if self.unpack is None:
            raise NotImplementedError(f"only the host can read {self.label}")
        return self.unpack(self.parts, dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.multiply is None:
            return super().linear(x, bias)
        return self.multiply(self.parts, x, bias)

    def tensors(self) -> list[Tensor]:
        return list(self.parts)

    def with_tensors(self, tensors: Iterator[Any]) -> Packed:
        return replace(self, parts=tuple(next(tensors) for _ in self.parts))

    def describe(self) -> str:
        return f"Hosted({self.label})"


class PackedLinear(nn.Module):
    """Takes the place, in a twin, of a linear layer whose weight is not a plain parameter."""

    def __init__(self, weight: Weight, bias: Tensor | None, shape: Sequence[int]) -> None:
        super().__init__()
        vars(self).update(weight=weight, bias=bias, out_features=shape[0], in_features=shape[1])

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = vars(self)["weight"], vars(self)["bias"]
        bias = None if bias is None else bias.to(x.dtype)
        if isinstance(weight, Packed):
            return weight.linear(x, bias)
        return F.linear(x, weight.to(x.dtype), bias)


def tensors_of(weights: Iterable[Weight]) -> list[Tensor]:
    return [t for w in weights for t in (w.tensors() if isinstance(w, Packed) else (w,))]


def hollow(weights: Sequence[Weight]) -> list[Weight]:
    """Their formats, with no memory behind them."""
    return rebuilt(weights, (torch.empty(0, device="meta") for _ in tensors_of(weights)))


def rebuilt(weights: Iterable[Weight], tensors: Iterable[Any]) -> list[Weight]:
    """The same weights, made of other `tensors`."""
    rest = iter(tensors)
    return [w.with_tensors(rest) if isinstance(w, Packed) else next(rest) for w in weights]
