"""A UNet's gated feed-forward layer as one matrix product, for GPUs with tensor copy engines.

Each program computes the same columns of both halves, so the product is never written out.
"""

import triton
import triton.language as tl
from torch import Tensor

from .driver import Tiled
from .launch import Launcher, aligned, ceil_div, multiprocessors

_ROWS, _DEPTH = 128, 64
#: Columns, warps, stages, and programs for each multiprocessor. Two at a time hide the gating.
_WIDE, _NARROW = (128, 8, 4, 1), (64, 4, 3, 2)
_LEAST_WIDE = 1024  # rows, and depth


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """The exact form, to within 1e-6. The polynomial is a fit to -log2 of the normal tail."""
    size = tl.abs(x)
    bits = (4.968045e-4 * size - 7.257669e-3) * size + 5.22839e-2
    bits = ((bits * size + 0.4594676) * size + 1.1510402) * size + 1.0
    return tl.maximum(x, 0.0) - size * tl.exp2(-bits)


@triton.jit(do_not_specialize=["rows"])
def _geglu(
    bias: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    down = tl.cdiv(rows, ROWS)
    tiles, programs = down * tl.cdiv(width, COLUMNS), tl.num_programs(0)
    # A second count of the tiles lets the next tile's loads start before this one is stored.
    stored = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tiles, programs, flatten=True):
        row, column = tile % down * ROWS, tile // down * COLUMNS
        both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for step in range(tl.cdiv(depth, DEPTH)):
            halves = weight.load([0, column, step * DEPTH]).reshape(2 * COLUMNS, DEPTH)
            both = tl.dot(x.load([row, step * DEPTH]), halves.T, both)
        value, gate = both.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        stored += programs
        row, column = stored % down * ROWS, stored // down * COLUMNS
        channel = column + tl.arange(0, COLUMNS)
        value += tl.load(bias + channel, channel < width).to(tl.float32)[None, :]
        gate += tl.load(bias + width + channel, channel < width).to(tl.float32)[None, :]
        out.store([row, column], (value * _gelu(gate)).to(bias.dtype.element_ty))


def geglu(launch: Launcher, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    width, depth = weight.shape[0] // 2, weight.shape[1]
    flat, halves = aligned(x).view(-1, depth), aligned(weight).view(2, width, depth)
    rows, out = flat.shape[0], x.new_empty(*x.shape[:-1], width)
    columns, warps, stages, sharing = _WIDE if min(rows, depth) >= _LEAST_WIDE else _NARROW
    tiles = ceil_div(rows, _ROWS) * ceil_div(width, columns)
    launch(
        _geglu, (min(tiles, sharing * multiprocessors(x.device)), 1, 1), aligned(bias),
        Tiled(flat, (_ROWS, _DEPTH)), Tiled(halves, (2, columns, _DEPTH)),
        Tiled(out.view(rows, width), (_ROWS, columns)),
        rows, width, depth, warps=warps, stages=stages, ROWS=_ROWS, COLUMNS=columns, DEPTH=_DEPTH,
    )  # fmt: skip
    return out
