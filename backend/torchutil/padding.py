"""Recognises convolutions that pad with the image's opposite edge, as for seamless tiling.

For both axes a node sets `padding_mode`. For one it replaces `_conv_forward` on each layer, with a
function of its own. We stand in for that if it can only pad and convolve, and a probe shows how.
"""

import itertools
import types
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base.override import is_replaced
from ..base.packages import package_of
from .values import SCALARS

METHOD = "_conv_forward"
#: All that such a function may name, apart from torch's modules and the layer's plain attributes.
_TORCHS = frozenset({"nn", "functional", "modules", "utils", "_pair", "pad", "conv2d"})
_DEEPEST = 3  # functions inside closures


@dataclass(frozen=True)
class Seamless:
    """Takes the place of a layer's `_conv_forward`, and keeps feature maps channels-last."""

    rows: bool  # whether that axis wraps around; the other kind of padding is zeros
    columns: bool
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tall, wide = self.padding
        zeros = tall * (not self.rows), wide * (not self.columns)
        x = self._wrapped(x, tall, wide)
        return F.conv2d(x, weight, bias, self.stride, zeros, self.dilation, self.groups)

    def doubling(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Doubles pixels and convolves, given the `transposed` form of a 3x3 weight."""
        cut = 1 + 2 * self.rows, 1 + 2 * self.columns
        return F.conv_transpose2d(self._wrapped(x, 1, 1), weight, bias, stride=2, padding=cut)

    def _wrapped(self, x: Tensor, tall: int, wide: int) -> Tensor:
        tall, wide = tall * self.rows, wide * self.columns
        if not (tall or wide):
            return x
        return F.pad(x.movedim(1, 3), (0, 0, wide, wide, tall, tall), "circular").movedim(3, 1)


def seamless(layer: Any) -> Seamless | None:
    """None if the layer pads in torch's other ways, or in a way that is not understood."""
    if METHOD in vars(layer):
        if isinstance(own := vars(layer)[METHOD], Seamless):  # as in a twin
            return own
        if is_replaced(layer, METHOD):
            return _recognised(layer) if _is_usual(layer) else None
    is_circular = getattr(layer, "padding_mode", None) == "circular"
    return _like(layer, True, True) if is_circular and _is_usual(layer) else None


def packages(layer: nn.Module) -> set[str]:
    """Those of the function that replaced the method of a layer which is `seamless`."""
    return {package_of(it.__globals__.get("__name__")) for it in _functions(vars(layer)[METHOD])}


def _is_usual(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and not isinstance(layer.padding, str)


def _like(layer: Any, rows: bool, columns: bool) -> Seamless:
    return Seamless(rows, columns, layer.stride, layer.padding, layer.dilation, layer.groups)


def _recognised(layer: Any) -> Seamless | None:
    function = vars(layer)[METHOD]
    # Small whole numbers, which no order of adding rounds.
    generator = torch.Generator().manual_seed(0)
    sides = [(side + 2) * gap for side, gap in zip(layer.kernel_size, layer.dilation, strict=True)]
    shapes = (1, layer.groups, *sides), (layer.groups, 1, *layer.kernel_size), (layer.groups,)
    given = [torch.randint(1, 99, s, generator=generator, device="cpu").float() for s in shapes]
    with suppress(Exception):  # it is other people's code
        if not _only_pads(function, layer, _DEEPEST):
            return None
        result = function(*given)
        ways = (_like(layer, *axes) for axes in itertools.product((False, True), repeat=2))
        return next((way for way in ways if torch.equal(way(*given), result)), None)
    return None


def _only_pads(value: Any, layer: nn.Module, depth: int) -> bool:
    """Whether it reaches no state but the layer's plain attributes, which a structure watches."""
    if isinstance(value, types.MethodType):
        # A node's own method may be the function. It must then read nothing of the node.
        owner, function = value.__self__, value.__func__
        names = function.__code__.co_names if isinstance(function, types.FunctionType) else ()
        reads_owner = owner is not layer and any(hasattr(owner, name) for name in names)
        return not reads_owner and _only_pads(function, layer, depth)
    if not isinstance(value, types.FunctionType):
        return value is layer or _is_constant(value) or _is_torchs(value)
    code, scope = value.__code__, value.__globals__
    own = {name: tuple(it) if type(it) is list else it for name, it in vars(layer).items()}
    settings = {name for name, it in own.items() if _is_constant(it) and name not in scope}
    torchs = {name for name in code.co_names if _is_torchs(scope.get(name))}
    has_more_code = any(isinstance(constant, types.CodeType) for constant in code.co_consts)
    others = set(code.co_names) - settings - torchs - (_TORCHS - scope.keys())
    if others or has_more_code or not depth:
        return False
    return all(_only_pads(held, layer, depth - 1) for held in _held_by(value))


def _is_constant(value: object) -> bool:
    return type(value) in SCALARS or (type(value) is tuple and all(map(_is_constant, value)))


def _is_torchs(value: object) -> bool:
    return any(value is it for it in (torch, nn, F, F.pad, F.conv2d, nn.modules.utils._pair))


def _held_by(function: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _functions(value: Any) -> Iterator[types.FunctionType]:
    if isinstance(function := getattr(value, "__func__", value), types.FunctionType):
        yield function
        for held in _held_by(function):
            yield from _functions(held)
