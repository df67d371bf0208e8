"""GELU and the rounding of its result to fp8, with a given scale or one for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activations import gelu
from ..launch import Launcher, dense_rows
from .rounding import FP8, FP8_MOST, LEAST_BOUND

_TILE = 2048


@triton.jit
def _largest(row: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    most = tl.zeros((TILE,), tl.float32)
    for start in range(0, width, TILE):
        column = start + tl.arange(0, TILE)
        most = tl.maximum(most, tl.abs(tl.load(row + column, column < width, other=0.0)))
    return tl.max(most)


@triton.jit
def _write(
    row: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    GELU: tl.constexpr,
    MOST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    for start in range(0, width, TILE):
        column = start + tl.arange(0, TILE)
        value = tl.load(row + column, column < width).to(tl.float32)
        if GELU:
            value = gelu(value)
        value = tl.clamp(value * factor, -MOST, MOST, tl.PropagateNan.ALL)
        tl.store(out + column, value.to(out.dtype.element_ty), column < width)


@triton.jit
def _quantise(
    x: tl.tensor,
    before: tl.tensor,
    given: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    pitch: tl.tensor,
    width: tl.tensor,
    before_width: tl.tensor,
    GIVEN: tl.constexpr,
    MOST: tl.constexpr,
    LEAST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x += row * pitch
    before += row * before_width
    out += row * (before_width + width)
    if GIVEN:
        scale = tl.load(given).to(tl.float32)
    else:
        bound = tl.maximum(_largest(x, width, TILE), _largest(before, before_width, TILE))
        scale = tl.maximum(bound, LEAST) / MOST
    tl.store(scales + row, scale)
    _write(before, out, before_width, 1 / scale, False, MOST, TILE)
    _write(x, out + before_width, width, 1 / scale, True, MOST, TILE)


def quantise(
    launch: Launcher, x: Tensor, before: Tensor | None, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    (rows, width), x = x.shape, dense_rows(x)
    before_width = 0 if before is None else before.shape[1]
    out = x.new_empty(rows, before_width + width, dtype=FP8)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    launch(
        _quantise, (rows, 1, 1), x, x if before is None else before.contiguous(),
        scales if scale is None else scale, out, scales, x.stride(0), width, before_width,
        GIVEN=scale is not None, MOST=FP8_MOST, LEAST=LEAST_BOUND, TILE=_TILE,
    )  # fmt: skip
    return out, scales
