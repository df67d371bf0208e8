"""Makes the input of an int8 product in one pass: a norm or an activation, the rotation, rounding.

A program keeps one token in registers, as a row of tiles, so memory is read once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activations import gelu
from ..launch import Launcher, dense_rows
from .rounding import LEAST_INT8_SCALE, Rows

#: Up to a width, the warps that were fastest on an H100. Wider rows take 16.
_WARPS = {4096: 2, 8192: 4}


@triton.jit
def _load(row: tl.tensor, place: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(row + place, place < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _hadamard(WARPS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """16x16, with regular Hadamard matrices of `SIZE` on its diagonal."""
    differing = tl.arange(0, 16)[None, :, None] ^ tl.arange(0, 16)[None, None, :]
    signs = tl.where((differing % 4 == 3) != (differing // 4 == 3), -1.0, 1.0)
    return tl.where(differing < SIZE, signs, 0.0).broadcast_to(WARPS, 16, 16)


@triton.jit
def _rotated(
    value: tl.tensor, TYPE: tl.constexpr, WARPS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """A rotation of 256 values is one of 16 down a square's columns, and one along its rows."""
    if GROUP > 16:  # a mean, not a sum, so that fp16 cannot overflow between the two
        down = _hadamard(WARPS, GROUP // 16) * (16 / GROUP)
        value = tl.dot(down.to(TYPE), value.to(TYPE), input_precision="ieee")
    if GROUP:
        along = _hadamard(WARPS, min(GROUP, 16)) * (max(GROUP // 16, 1) / GROUP**0.5)
        value = tl.dot(value.to(TYPE), along.to(TYPE), input_precision="ieee")
    return value


@triton.jit(do_not_specialize=["eps", "tokens"])
def _int8_rows(
    x: tl.tensor,
    factor: tl.tensor,
    before: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    pitch: tl.tensor,
    factor_pitch: tl.tensor,
    before_pitch: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    BEFORE: tl.constexpr,
    GROUP: tl.constexpr,
    WARPS: tl.constexpr,
    LEAST: tl.constexpr,
) -> None:
    TILE: tl.constexpr = 256 * WARPS
    FIRST: tl.constexpr = (BEFORE + TILE - 1) // TILE
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    row = tl.program_id(0).to(tl.int64)
    place = tl.arange(0, WARPS)[:, None, None] * 256 + tl.arange(0, 16)[None, :, None] * 16
    place += tl.arange(0, 16)[None, None, :]

    given = ()  # type: tuple[tl.tensor, ...]
    for tile in tl.static_range(TILES):
        given += (_load(x + row * pitch, tile * TILE + place, WIDTH),)
    mean, spread = 0.0, tl.zeros(place.shape, tl.float32)
    if STEP == "layer norm":
        total = tl.zeros(place.shape, tl.float32)
        for tile in tl.static_range(TILES):
            total += given[tile]
        mean = tl.sum(total) / WIDTH
    if STEP == "layer norm" or STEP == "RMS norm":
        for tile in tl.static_range(TILES):
            centred = tl.where(tile * TILE + place < WIDTH, given[tile] - mean, 0.0)
            spread += centred * centred
        inverse = tl.rsqrt(tl.sum(spread) / WIDTH + eps)
        vector = row // tokens * WIDTH

    rotated = ()  # type: tuple[tl.tensor, ...]
    for tile in tl.static_range(FIRST):
        value = _load(before + row * before_pitch, tile * TILE + place, BEFORE)
        rotated += (_rotated(value, x.dtype.element_ty, WARPS, GROUP),)
    for tile in tl.static_range(TILES):
        value, column = given[tile], tile * TILE + place
        if STEP == "GELU":
            value = gelu(value)
        elif STEP == "SwiGLU":
            value *= tl.sigmoid(value) * _load(factor + row * factor_pitch, column, WIDTH)
        elif STEP != "nothing":
            value = (value - mean) * inverse * _load(gain + vector, column, WIDTH)
            value += _load(shift + vector, column, WIDTH)
        rotated += (_rotated(value, x.dtype.element_ty, WARPS, GROUP),)

    most = tl.abs(rotated[0])
    for tile in tl.static_range(1, FIRST + TILES):
        most = tl.maximum(most, tl.abs(rotated[tile]))
    scale = tl.maximum(tl.max(most) / 127, LEAST)
    tl.store(scales + row, scale)
    out += row * (BEFORE + WIDTH)
    for tile in tl.static_range(FIRST + TILES):
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits, faster than a conversion.
        whole = (rotated[tile] * (1 / scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        if tile < FIRST:
            tl.store(out + tile * TILE + place, whole, tile * TILE + place < BEFORE)
        else:
            column = (tile - FIRST) * TILE + place
            tl.store(out + BEFORE + column, whole, column < WIDTH)


def int8_rows(launch: Launcher, rows: Rows, group: int) -> tuple[Tensor, Tensor]:
    x, factor, before = (
        _matrix(rows.x if part is None else part) for part in (rows.x, rows.factor, rows.before)
    )
    gain, shift = (x if part is None else part.contiguous() for part in (rows.gain, rows.shift))
    samples = 1 if rows.gain is None else len(rows.gain)
    warps = next((count for width, count in _WARPS.items() if rows.width <= width), 16)
    out = x.new_empty(len(x), rows.width, dtype=torch.int8)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    launch(
        _int8_rows, (len(x), 1, 1), x, factor, before, gain, shift, out, scales,
        x.stride(0), factor.stride(0), before.stride(0), len(x) // samples,
        float(rows.eps), warps=warps, STEP=rows.step.value, WIDTH=x.shape[1],
        BEFORE=rows.width - x.shape[1], GROUP=group, WARPS=warps, LEAST=LEAST_INT8_SCALE,
    )  # fmt: skip
    return out, scales


def _matrix(tokens: Tensor) -> Tensor:
    return dense_rows(tokens.reshape(-1, tokens.shape[-1]))
