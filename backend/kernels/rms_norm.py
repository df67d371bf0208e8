"""The video autoencoders' norm over each pixel's channels, with a bias before it and SiLU after."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, ceil_div
from .mirror import source_row

_TILE = 1024  # elements of each part


@triton.jit(do_not_specialize=["rows", "area", "line", "eps"])
def _rms_norm(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    rows: tl.tensor,
    pitch: tl.tensor,
    area: tl.tensor,
    line: tl.tensor,
    eps: tl.tensor,
    SILU: tl.constexpr,
    MIRRORED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel, used = tl.arange(0, WIDTH)[None, :], row < rows
    out += row * pitch + channel
    if MIRRORED:
        row = source_row(row, area, line)
    x += row * (PARTS * WIDTH) + channel
    squares = tl.zeros((ROWS, WIDTH), tl.float32)
    for part in tl.static_range(PARTS):
        value = tl.load(x + part * WIDTH, used, other=0.0).to(tl.float32)
        value += tl.load(shift + part * WIDTH + channel).to(tl.float32)
        squares += value * value
    scale = tl.rsqrt(tl.maximum(tl.sum(squares, 1), 1e-24) / (PARTS * WIDTH) + eps)[:, None]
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
    eps: float = 0.0,
    silu: bool = False,
    out: Tensor | None = None,
    mirrored: bool = False,
) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x) if out is None else out
    channels = x.shape[-1]
    # 96 channels are three parts of 32. As one tile of 128, a quarter of the lanes would idle.
    rows, width = out.numel() // channels, min(channels & -channels, _TILE)
    tile_rows, pitch = _TILE // width, out.view(rows, channels).stride(0)
    area, line = (out.shape[1] * out.shape[2], out.shape[2]) if mirrored else (0, 0)
    launch(
        _rms_norm, (ceil_div(rows, tile_rows), 1, 1), x, out, weight.contiguous(),
        shift.contiguous(), rows, pitch if rows > 1 else channels, area, line, float(eps),
        SILU=silu, MIRRORED=mirrored, ROWS=tile_rows, WIDTH=width, PARTS=channels // width,
    )  # fmt: skip
    return out
