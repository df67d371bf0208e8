"""The video autoencoders' norm over each pixel's channels, with a bias before it and SiLU after."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher

_TILE = 2048  # elements


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    used = channel < channels
    mask, offsets = (row < rows) & used, row * channels + channel
    value = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    value += tl.load(shift + channel, used, other=0.0).to(tl.float32)
    value *= tl.rsqrt(tl.maximum(tl.sum(value * value, 1), 1e-24) / channels)[:, None]
    value *= tl.load(weight + channel, used, other=0.0).to(tl.float32)
    if SILU:
        value *= tl.sigmoid(value)
    tl.store(out + offsets, value.to(out.dtype.element_ty), mask)


def rms_norm(
    launch: Launcher,
    x: Tensor,
    weight: Tensor,
    shift: Tensor,
    *,
    silu: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x) if out is None else out
    channels = x.shape[-1]
    rows, width = x.numel() // channels, 1 << (channels - 1).bit_length()
    tile_rows = max(_TILE // width, 1)
    launch(
        _rms_norm, (-(-rows // tile_rows), 1, 1), x, out, weight.contiguous(), shift.contiguous(),
        rows, channels, SILU=silu, ROWS=tile_rows, CHANNELS=width,
    )  # fmt: skip
    return out
