"""A linear layer whose weight is fp8, and whose input is rounded to fp8 too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.quantised import rounding
from ..torchutil import modules, products
from . import context
from .library import define

_ROWS_AT_ONCE = 4096  # rounding takes their copy in fp32
_WIDENED = torch.float8_e4m3fn, torch.float8_e5m2
_LEAST_WIDENED = 2**20  # elements; below it our launch takes longer than torch's cast


def rounded(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> list[Tensor]:
    """`x` in fp8, and `scale`, or without one the scale of each row."""
    scales = rounding.row_scales(x) if scale is None else scale.float().reshape(())
    return [rounding.to_fp8(x, scales, dtype), scales]


def multiplied(
    given: list[Tensor], weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`given` is what `rounded` gave."""
    x, x_scales = (part.flatten(0, -2).contiguous() if part.ndim else part for part in given)
    product: Tensor = PRODUCT(x, x_scales, weight, scales, bias, dtype)
    return product.view(*given[0].shape[:-1], len(weight))


def _linear(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, input_scale: Tensor | None
) -> Tensor:
    pieces = x.reshape(-1, x.shape[-1]).split(_ROWS_AT_ONCE)
    values, x_scales = zip(*(rounded(p, input_scale, weight.dtype) for p in pieces), strict=True)
    given = [torch.cat(values), torch.cat(x_scales) if input_scale is None else x_scales[0]]
    return multiplied(given, weight, scales, bias, x.dtype).view(*x.shape[:-1], len(weight))


#: What a format calls. In a trace it marks the layer, and a pattern takes it apart.
LINEAR = define(
    "fp8_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias, Tensor? input_scale) "
    "-> Tensor",
    _linear,
    lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)),
)
PRODUCT = define(
    "fp8_product(Tensor x, Tensor x_scales, Tensor weight, Tensor scales, Tensor? bias, "
    "ScalarType dtype) -> Tensor",
    products.scaled_linear,
    lambda x, _, weight, __, ___, dtype: x.new_empty(x.shape[0], len(weight), dtype=dtype),
)


def all_widened(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Each one `widened`. A block's biases and norms take one launch instead of a dozen."""
    small = [it for it in weights if it.ndim == 1 and it.dtype == weights[0].dtype]
    copies = {id(it): torch.empty_like(it, dtype=dtype) for it in small}
    modules.copy_all([(copies[id(it)], it) for it in small])
    return [copies[id(it)] if id(it) in copies else widened(it, dtype) for it in weights]


def widened(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)` for plain fp8, for which torch's own cast is slow."""
    if weight.dtype in _WIDENED and weight.numel() >= _LEAST_WIDENED and weight.is_contiguous():
        return context.kernels_or_references(weight.device).widen(weight, None, dtype)
    return weight.to(dtype)
