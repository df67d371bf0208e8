"""GELU and the rounding of its result to fp8, with a scale for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher
from .reference import FP8, FP8_MOST, LEAST_BOUND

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
    TILE: tl.constexpr,
) -> None:
    for start in range(0, width, TILE):
        column = start + tl.arange(0, TILE)
        value = tl.load(row + column, column < width).to(tl.float32)
        if GELU:  # the form with tanh, written as a sigmoid
            value *= tl.sigmoid(value * (1.5957691216 + 0.0713548163 * value * value))
        tl.store(out + column, (value * factor).to(out.dtype.element_ty), column < width)


@triton.jit
def _quantise(
    x: tl.tensor,
    before: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    pitch: tl.tensor,
    width: tl.tensor,
    before_width: tl.tensor,
    MOST: tl.constexpr,
    LEAST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x += row * pitch
    before += row * before_width
    out += row * (before_width + width)
    bound = tl.maximum(_largest(x, width, TILE), _largest(before, before_width, TILE))
    scale = tl.maximum(bound, LEAST) / MOST
    tl.store(scales + row, scale)
    _write(before, out, before_width, 1 / scale, False, TILE)
    _write(x, out + before_width, width, 1 / scale, True, TILE)


def quantise(launch: Launcher, x: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor]:
    (rows, width), x = x.shape, x if x.stride(1) == 1 else x.contiguous()
    before_width = 0 if before is None else before.shape[1]
    out = x.new_empty(rows, before_width + width, dtype=FP8)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    launch(
        _quantise, (rows, 1, 1), x, x if before is None else before.contiguous(), out, scales,
        x.stride(0), width, before_width, MOST=FP8_MOST, LEAST=LEAST_BOUND, TILE=_TILE,
    )  # fmt: skip
    return out, scales
