"""The video autoencoders' norm over each pixel's channels, with a bias before it and SiLU after."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, ceil_div

_TILE = 1024  # elements of each part


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    rows: tl.tensor,
    pitch: tl.tensor,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel, used = tl.arange(0, WIDTH)[None, :], row < rows
    x += row * (PARTS * WIDTH) + channel
    out += row * pitch + channel
    squares = tl.zeros((ROWS, WIDTH), tl.float32)
    for part in tl.static_range(PARTS):
        value = tl.load(x + part * WIDTH, used, other=0.0).to(tl.float32)
        value += tl.load(shift + part * WIDTH + channel).to(tl.float32)
        squares += value * value
    scale = tl.rsqrt(tl.maximum(tl.sum(squares, 1), 1e-24) / (PARTS * WIDTH))[:, None]
    for part in tl.static_range(PARTS):
        value = tl.load(x + part * WIDTH, used, other=0.0).to(tl.float32)
        value += tl.load(shift + part * WIDTH + channel).to(tl.float32)
        value *= scale * tl.load(weight + part * WIDTH + channel).to(tl.float32)
        if SILU:
            value *= tl.sigmoid(value)
        tl.store(out + part * WIDTH, value.to(out.dtype.element_ty), used)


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
    # 96 channels are three parts of 32. As one tile of 128, a quarter of the lanes would idle.
    rows, width = x.numel() // channels, min(channels & -channels, _TILE)
    tile_rows, pitch = _TILE // width, out.view(rows, channels).stride(0)
    launch(
        _rms_norm, (ceil_div(rows, tile_rows), 1, 1), x, out, weight.contiguous(),
        shift.contiguous(), rows, pitch if rows > 1 else channels,
        SILU=silu, ROWS=tile_rows, WIDTH=width, PARTS=channels // width,
    )  # fmt: skip
    return out
