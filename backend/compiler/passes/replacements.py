"""Plain functions that patterns put in a graph. The worker traces through them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.fused import ACCUMULATE, QUANTISE, ROPE_IN_PLACE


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


def rotated_in_place(x: Tensor, *rest: Any) -> Tensor:
    ROPE_IN_PLACE(x, *rest)
    return x


def quantised_gelu(x: Tensor, before: Tensor | None, scale: Tensor | None) -> list[Tensor]:
    """As `fp8.rounded`, of `before` joined with the GELU of `x`."""
    rows = [None if part is None else part.flatten(0, -2) for part in (x, before)]
    values, scales = (part.view(*x.shape[:-1], part.shape[1]) for part in QUANTISE(*rows, scale))
    return [values, scales if scale is None else scale.float().reshape(())]


def gain_and_shift(x: Tensor, steps: list[list[Tensor | None]]) -> list[Tensor]:
    """One gain and one shift for each sample of `x`, from several of them in a row."""
    gain = torch.ones(1, x.shape[-1], dtype=torch.float32, device=x.device)
    shift = torch.zeros_like(gain)
    for step in steps:
        factor, term = (None if v is None else v.reshape(-1, x.shape[-1]) for v in step)
        if factor is not None:
            gain, shift = gain * factor, shift * factor
        if term is not None:
            shift = shift + term
    return [part.contiguous() for part in torch.broadcast_tensors(gain, shift)]
