"""A residual sum with the bias of the convolution before it folded in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, ceil_div

_TILE_ROWS, _TILE_CHANNELS = 32, 64


@triton.jit(do_not_specialize=["rows"])
def _residual_add(
    x: tl.tensor,
    skip: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    columns = tl.cdiv(channels, CHANNELS)
    row = (tl.program_id(0) // columns).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channel = tl.program_id(0) % columns * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    mask = (row < rows)[:, None] & (channel < channels)
    offsets = row[:, None] * channels + channel
    value = tl.load(x + offsets, mask).to(tl.float32)
    value += tl.load(bias + channel, channel < channels).to(tl.float32)
    value += tl.load(skip + offsets, mask).to(tl.float32)
    tl.store(out + offsets, value.to(out.dtype.element_ty), mask)


def residual_add(
    launch: Launcher, x: Tensor, skip: Tensor, bias: Tensor, *, out: Tensor | None = None
) -> Tensor:
    x, skip = x.contiguous(), skip.expand_as(x).contiguous()
    rows, channels = x.shape[0] * x.shape[1], x.shape[2]
    out = torch.empty_like(x) if out is None else out
    programs = ceil_div(rows, _TILE_ROWS) * ceil_div(channels, _TILE_CHANNELS)
    launch(
        _residual_add, (programs, 1, 1), x, skip, bias.contiguous(), out, rows, channels,
        ROWS=_TILE_ROWS, CHANNELS=_TILE_CHANNELS,
    )  # fmt: skip
    return out
