"""The product of two int8 matrices, with their scales and the bias applied before it is written."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..driver import Tiled
from ..launch import Launcher, ceil_div
from .rounding import Tiling

_BAND = 8  # tiles of rows that go through the columns together, and so share weights in the cache


@triton.jit(do_not_specialize=["rows", "scale_pitch"])
def _int8_product(
    x_scales: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    scale_pitch: tl.tensor,
    BIASED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    COPY_ENGINE: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    tile, in_band = tl.program_id(0), BAND * tl.cdiv(width, COLUMNS)
    top = tile // in_band * BAND
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, BAND)
    first_row = (top + tile % in_band % height) * ROWS
    first_column = tile % in_band // height * COLUMNS
    row, column = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.int32)
    if COPY_ENGINE:
        for step in range(tl.cdiv(depth, DEPTH)):
            left = x.load([first_row, step * DEPTH])
            right = weight.load([first_column, step * DEPTH])
            total = tl.dot(left, right.T, total, out_dtype=tl.int32)
    else:
        inner = tl.arange(0, DEPTH)[None, :]
        x += (row % rows).to(tl.int64)[:, None] * depth + inner
        weight += (column % width).to(tl.int64)[:, None] * depth + inner
        for start in range(0, depth, DEPTH):
            left = tl.load(x + start, inner < depth - start, other=0)
            right = tl.load(weight + start, inner < depth - start, other=0)
            total = tl.dot(left, right.T, total, out_dtype=tl.int32)
    result = total.to(tl.float32) * tl.load(x_scales + row, row < rows)[:, None]
    result *= tl.load(scales + column * scale_pitch, column < width).to(tl.float32)[None, :]
    if BIASED:
        result += tl.load(bias + column, column < width).to(tl.float32)[None, :]
    if COPY_ENGINE:
        out.store([first_row, first_column], result.to(out.dtype))
    else:
        inside = (row < rows)[:, None] & (column < width)[None, :]
        out += row.to(tl.int64)[:, None] * width + column[None, :]
        tl.store(out, result.to(out.dtype.element_ty), inside)


def int8_product(
    launch: Launcher,
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    tiling: Tiling,
) -> Tensor:
    (rows, depth), width = x.shape, len(weight)
    if tiling.resident and depth % 16 == width % 16 == 0:
        from .hopper_product import hopper_product  # Gluon, which no other card needs

        return hopper_product(launch, x, x_scales, weight, scales, bias, dtype)
    out = x.new_empty(rows, width, dtype=dtype)
    matrices: list[Any] = [x.contiguous(), weight.contiguous(), out]
    # A tensor copy engine needs every row to begin at a multiple of 16 bytes.
    aligned = all(m.data_ptr() % 16 == m.shape[1] * m.itemsize % 16 == 0 for m in matrices)
    if copy_engine := tiling.copy_engine and aligned:
        tiles = (
            (tiling.rows, tiling.depth),
            (tiling.columns, tiling.depth),
            (tiling.rows, tiling.columns),
        )
        matrices = list(map(Tiled, matrices, tiles))
    programs = ceil_div(rows, tiling.rows) * ceil_div(width, tiling.columns)
    launch(
        _int8_product, (programs, 1, 1), x_scales,
        *matrices, scales.contiguous(), x_scales if bias is None else bias.contiguous(),
        rows, width, depth, int(scales.numel() > 1), warps=tiling.warps, stages=tiling.stages,
        BIASED=bias is not None, ROWS=tiling.rows, COLUMNS=tiling.columns, DEPTH=tiling.depth,
        COPY_ENGINE=copy_engine, BAND=_BAND,
    )  # fmt: skip
    return out
