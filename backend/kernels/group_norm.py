"""Channels-last GroupNorm in three launches, with the shifts before it and SiLU after it.

Groups of 10 or 30 channels do not suit a tile, so statistics are gathered for each channel and
merged afterwards. A shift only moves a channel's mean, so it costs no pass over the data.
`reference.gather_moments` describes the statistics. A small map is bound by its launches instead,
and takes one, with a program for each group.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, ceil_div, power_of_two
from .mirror import source_row

_TILE_ROWS, _TILE_CHANNELS = 32, 64
_MERGED = 2048  # moments at a time
_GROUP_TILE, _GROUPS_AT_ONCE, _SMALL_ROWS = 8192, 128, 1024
_PROGRAMS = 1024  # enough to fill a large GPU


@triton.jit
def _gn_values(
    x: tl.tensor,
    skip: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    ADD: tl.constexpr,
) -> tl.tensor:
    value = tl.load(x + offsets, mask, other=0.0)
    if ADD:
        total = (
            value.to(tl.float32) + bias + tl.load(skip + offsets, mask, other=0.0).to(tl.float32)
        )
        value = total.to(x.dtype.element_ty)
    return value


@triton.jit(do_not_specialize=["rows", "chunk_rows"])
def _gn_moments(
    x: tl.tensor,
    skip: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    moments: tl.tensor,
    rows: tl.tensor,
    chunk_rows: tl.tensor,
    channels: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    chunk, sample = tl.program_id(1), tl.program_id(2).to(tl.int64)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    used = channel < channels
    first = chunk * chunk_rows
    count = tl.minimum(chunk_rows, rows - first)
    origin = (sample * rows + first) * channels + channel
    shift = tl.load(bias + channel, used, other=0.0).to(tl.float32) if ADD else 0.0
    # Summing distances from a value of the channel stays accurate when the mean is large.
    pivot = _gn_values(x, skip, shift, origin, used, ADD).to(tl.float32)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    squares = tl.zeros((ROWS, CHANNELS), tl.float32)
    start = first * 0
    while start < count:  # Triton 3.6's interpreter cannot run `range` over a value
        row = start + tl.arange(0, ROWS)[:, None]
        mask = (row < count) & used
        offsets = origin + row.to(tl.int64) * channels
        tile = _gn_values(x, skip, shift, offsets, mask, ADD)
        if ADD:
            tl.store(out + offsets, tile, mask)
        distance = tl.where(mask, tile.to(tl.float32) - pivot, 0.0)
        total += distance
        squares += distance * distance
        start += ROWS
    offset = tl.sum(total, 0)[None, :] / count
    spread = tl.maximum(tl.sum(squares, 0)[None, :] - offset * offset * count, 0.0)
    moments += (sample * tl.num_programs(1) + chunk) * 3 * channels + channel
    tl.store(moments, tl.zeros((1, CHANNELS), tl.float32) + count, used)
    tl.store(moments + channels, pivot + offset, used)
    tl.store(moments + 2 * channels, spread, used)


@triton.jit(do_not_specialize=["chunks", "width", "eps"])
def _gn_merge(
    moments: tl.tensor,
    affine: tl.tensor,
    weight: tl.tensor,
    channel_shift: tl.tensor,
    sample_shift: tl.tensor,
    chunks: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    eps: tl.tensor,
    CHANNEL_SHIFT: tl.constexpr,
    SAMPLE_SHIFT: tl.constexpr,
    CHUNKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    sample, member = tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    channel, used = tl.program_id(0) * width + member, member < width
    shift = tl.zeros((WIDTH,), tl.float32)
    if CHANNEL_SHIFT:
        shift += tl.load(channel_shift + channel, used, other=0.0).to(tl.float32)
    if SAMPLE_SHIFT:
        shift += tl.load(sample_shift + sample * channels + channel, used, other=0.0).to(tl.float32)
    count, mean, spread = tl.sum(shift * 0.0), tl.sum(shift * 0.0), tl.sum(shift * 0.0)
    start = chunks * 0
    while start < chunks:
        chunk = start + tl.arange(0, CHUNKS)[:, None]
        mask = (chunk < chunks) & used[None, :]
        where = moments + (sample * chunks + chunk) * 3 * channels + channel[None, :]
        counts = tl.load(where, mask, other=0.0)
        means = tl.load(where + channels, mask, other=0.0) + shift[None, :]
        spreads = tl.load(where + 2 * channels, mask, other=0.0)
        more = tl.sum(counts)
        centre = tl.sum(means * counts) / more
        share = more / (count + more)
        spread += tl.sum(spreads + counts * (means - centre) * (means - centre))
        spread += count * share * (centre - mean) * (centre - mean)
        mean += share * (centre - mean)
        count += more
        start += CHUNKS
    scale = tl.load(weight + channel, used, other=0.0).to(tl.float32) / tl.sqrt(
        spread / count + eps
    )
    affine += sample * 2 * channels + channel
    tl.store(affine, mean - shift, used)
    tl.store(affine + channels, scale, used)


@triton.jit(do_not_specialize=["rows", "line"])
def _gn_apply(
    x: tl.tensor,
    out: tl.tensor,
    affine: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    line: tl.tensor,
    SILU: tl.constexpr,
    MIRRORED: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    sample = tl.program_id(1).to(tl.int64)
    columns = tl.cdiv(channels, CHANNELS)
    row = tl.program_id(0) // columns * ROWS + tl.arange(0, ROWS)
    channel = tl.program_id(0) % columns * CHANNELS + tl.arange(0, CHANNELS)
    used = channel < channels
    mask = (row < rows)[:, None] & used[None, :]
    pixel = sample * rows + row
    out += pixel[:, None] * channels + channel[None, :]
    if MIRRORED:
        pixel = source_row(pixel, rows, line)
    x += pixel[:, None] * channels + channel[None, :]
    affine += sample * 2 * channels + channel[None, :]
    value = tl.load(x, mask).to(tl.float32) - tl.load(affine, used[None, :])
    value *= tl.load(affine + channels, used[None, :])
    value += tl.load(bias + channel[None, :], used[None, :]).to(tl.float32)
    if SILU:
        value *= tl.sigmoid(value)
    tl.store(out, value.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows", "eps", "by_channel", "by_sample", "silu"])
def _gn_small(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    channel_shift: tl.tensor,
    sample_shift: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    eps: tl.tensor,
    by_channel: tl.tensor,
    by_sample: tl.tensor,
    silu: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ALL_WIDTH: tl.constexpr,
) -> None:
    sample, member = tl.program_id(1), tl.arange(0, ALL_WIDTH)[None, :]
    channel, used = tl.program_id(0) * WIDTH + member, member < WIDTH
    origin = sample * rows * channels + channel
    scale = tl.load(weight + channel, used, other=0.0).to(tl.float32)
    after = tl.load(bias + channel, used, other=0.0).to(tl.float32)
    sample_shift += sample * channels
    shift = tl.load(channel_shift + channel, member < WIDTH * by_channel, other=0.0).to(tl.float32)
    shift += tl.load(sample_shift + channel, member < WIDTH * by_sample, other=0.0).to(tl.float32)
    # Distances from the first row's mean stay accurate when the mean is large.
    shift -= tl.sum(tl.load(x + origin, used, other=0.0).to(tl.float32) + shift) / WIDTH
    total = tl.zeros((ROWS, ALL_WIDTH), tl.float32)
    squares = tl.zeros((ROWS, ALL_WIDTH), tl.float32)
    start = rows * 0
    while start < rows:
        row = start + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & used
        value = tl.where(mask, tl.load(x + origin + row * channels, mask).to(tl.float32) + shift, 0)
        total += value
        squares += value * value
        start += ROWS
    mean = tl.sum(total) / (rows * WIDTH)
    scale *= tl.rsqrt(tl.maximum(tl.sum(squares) / (rows * WIDTH) - mean * mean, 0.0) + eps)
    start = rows * 0
    while start < rows:
        row = start + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & used
        value = tl.load(x + origin + row * channels, mask).to(tl.float32) + shift
        value = (value - mean) * scale + after
        if silu > 0:
            value *= tl.sigmoid(value)
        tl.store(out + origin + row * channels, value.to(out.dtype.element_ty), mask)
        start += ROWS


def group_norm(
    launch: Launcher,
    x: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    *,
    silu: bool = False,
    channel_shift: Tensor | None = None,
    sample_shift: Tensor | None = None,
    moments: Tensor | None = None,
    out: Tensor | None = None,
    mirrored: bool = False,
) -> Tensor:
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    samples, rows, channels = x.shape
    width, is_new = channels // groups, out is None
    out = torch.empty_like(x) if out is None else out
    tile_width = max(16, power_of_two(width))
    shifts = (
        weight if channel_shift is None else channel_shift.contiguous(),
        weight if sample_shift is None else sample_shift.expand(samples, channels).contiguous(),
    )
    shifted = channel_shift is not None, sample_shift is not None
    is_small = rows * ceil_div(samples * groups, _GROUPS_AT_ONCE) <= _SMALL_ROWS
    if is_small and moments is None and is_new:
        launch(
            _gn_small, (groups, samples, 1), x, out, weight, bias, *shifts, rows, channels,
            float(eps), *map(int, (*shifted, silu)), warps=16,
            WIDTH=width, ROWS=max(_GROUP_TILE // tile_width, 1), ALL_WIDTH=tile_width,
        )  # fmt: skip
        return out
    if moments is None:
        # One allocation: each is a pair of nodes in a CUDA graph.
        moments, affine = _gather(launch, x, spare=samples * 2 * channels)
    else:
        affine = x.new_empty(samples * 2 * channels, dtype=torch.float32)
    launch(
        _gn_merge, (groups, samples, 1), moments, affine, weight, *shifts,
        moments.shape[1], width, channels, float(eps),
        CHANNEL_SHIFT=shifted[0], SAMPLE_SHIFT=shifted[1],
        CHUNKS=max(_MERGED // tile_width, 1), WIDTH=tile_width,
    )  # fmt: skip
    rows, line = (out.shape[1] * out.shape[2], out.shape[2]) if mirrored else (rows, 0)
    tiles = ceil_div(rows, _TILE_ROWS) * ceil_div(channels, _TILE_CHANNELS)
    launch(
        _gn_apply, (tiles, samples, 1), x, out, affine, bias, rows, channels, line,
        SILU=silu, MIRRORED=mirrored, ROWS=_TILE_ROWS, CHANNELS=_TILE_CHANNELS,
    )  # fmt: skip
    return out


def gather_moments(launch: Launcher, x: Tensor) -> Tensor:
    return _gather(launch, x.contiguous())[0]


def add_with_moments(
    launch: Launcher, x: Tensor, skip: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    out = torch.empty_like(x)
    return out, _gather(launch, x, (skip.contiguous(), bias.contiguous(), out))[0]


def _gather(
    launch: Launcher, x: Tensor, addition: Any = None, spare: int = 0
) -> tuple[Tensor, Tensor]:
    """The moments, and `spare` more numbers. `addition` is the skip, the bias and their sum."""
    samples, rows, channels = x.shape
    columns, row_tiles = ceil_div(channels, _TILE_CHANNELS), ceil_div(rows, _TILE_ROWS)
    chunk_rows = ceil_div(row_tiles, max(_PROGRAMS // (samples * columns), 1)) * _TILE_ROWS
    chunks = ceil_div(rows, chunk_rows)
    size = samples * chunks * 3 * channels
    scratch = x.new_empty(size + spare, dtype=torch.float32)
    launch(
        _gn_moments, (columns, chunks, samples), x, *(addition or (x, x, x)), scratch,
        rows, chunk_rows, channels,
        ADD=addition is not None, ROWS=_TILE_ROWS, CHANNELS=_TILE_CHANNELS,
    )  # fmt: skip
    return scratch[:size].view(samples, chunks, 3, channels), scratch[size:]
