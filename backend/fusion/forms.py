"""Plain functions that patterns put in a graph. The compile process traces through them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import reference
from .operators import ACCUMULATE, QUANTISE, SCALED_LINEAR


def add_linear(skip: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The kernel that makes `skip` adds the bias, and the product adds itself to that."""
    total = (skip.clone() if bias is None else skip + bias).contiguous()
    ACCUMULATE(total, x, weight)
    return total


def linear_of_both(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on the concatenation of two tensors, which is never made."""
    depth = first.shape[-1]
    total = F.linear(first, weight[:, :depth], bias).contiguous()
    ACCUMULATE(total, second, weight[:, depth:])
    return total


def quantised(x: Tensor) -> list[Tensor]:
    """Its rows in fp8, and their scales. Inductor joins this to the kernel that makes `x`."""
    scales = reference.row_scales(x)
    return [(x.float() * scales.reciprocal()).to(reference.FP8), scales]


def quantised_gelu(x: Tensor, before: Tensor | None) -> list[Tensor]:
    rows = [None if part is None else part.flatten(0, -2) for part in (x, before)]
    return [part.view(*x.shape[:-1], part.shape[1]) for part in QUANTISE(*rows)]


def scaled_linear(
    given: list[Tensor], weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    x, x_scales = (part.flatten(0, -2).contiguous() for part in given)
    product = SCALED_LINEAR(x, x_scales, weight, scales, bias)
    return product.view(*given[0].shape[:-1], len(weight)).to(dtype)
