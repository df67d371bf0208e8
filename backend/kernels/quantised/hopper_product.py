"""The int8 product on the asynchronous matrix units of an H100 or H200.

It is written in Gluon, Triton's lower level. Triton itself waits for each int8 instruction.
A program stays on its multiprocessor, and loads the next tile's inputs while it writes one out.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..driver import Tiled
from ..gluon_names import barrier, load_tile, store_tile
from ..launch import Launcher, aligned, ceil_div, multiprocessors

_ROWS, _HALF, _DEPTH = 128, 128, 128


@gluon.jit
def _corner(tile: gl.tensor, counts: gl.tuple, BAND: gl.constexpr) -> tuple[gl.tensor, ...]:
    """A band of tiles goes through the columns together, and so shares weights in the cache."""
    down, across, _ = counts
    top, inside = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = gl.maximum(gl.minimum(down - top, BAND), 1)
    return top + inside % height, inside // height


@gluon.jit
def _fetch(
    ahead: gl.tuple,
    slot: gl.tensor,
    sources: gl.tuple,
    buffers: gl.tuple,
    counts: gl.tuple,
    BAND: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Starts to load the step that is `ahead`, and returns the one after it."""
    tile, step, row, column = ahead
    x, weight = sources
    lefts, rights, arrivals = buffers
    ROWS: gl.constexpr = x.block_type.shape[0]
    DEPTH: gl.constexpr = x.block_type.shape[1]
    HALF: gl.constexpr = weight.block_type.shape[0]
    exists, arrival, right = tile < counts[0] * counts[1], arrivals.index(slot), rights.index(slot)
    low = column * 2 * HALF
    high, inner = low + HALF, step * DEPTH
    mbarrier.expect(arrival, x.block_type.nbytes + 2 * weight.block_type.nbytes, exists)
    load_tile(x, [row * ROWS, inner], arrival, lefts.index(slot), exists)
    load_tile(weight, [low, inner], arrival, right.slice(0, HALF), exists)
    load_tile(weight, [high, inner], arrival, right.slice(HALF, HALF), exists)
    step += 1
    if step == counts[2]:
        tile, step = tile + gl.num_programs(0), 0
        row, column = _corner(tile, counts, BAND)
    return tile, step, row, column


@gluon.jit
def _finished(
    half: gl.tensor,
    row_scales: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    start: gl.tensor,
    width: gl.tensor,
    scale_pitch: gl.tensor,
    LAYOUT: gl.constexpr,
    BIASED: gl.constexpr,
) -> gl.tensor:
    result = gl.convert_layout(half, LAYOUT, assert_trivial=True).to(gl.float32)
    column = start + gl.arange(0, half.shape[1], gl.SliceLayout(0, LAYOUT))
    result *= row_scales[:, None]
    result *= gl.load(scales + column * scale_pitch, column < width).to(gl.float32)[None, :]
    if BIASED:
        result += gl.load(bias + column, column < width).to(gl.float32)[None, :]
    return result


@gluon.jit
def _write(
    out: gl.tensor, staged: gl.tensor, row: gl.tensor, column: gl.tensor, value: gl.tensor
) -> None:
    value = value.to(out.dtype)
    tma.store_wait(0)
    barrier()
    staged.store(value)
    hopper.fence_async_shared()
    barrier()
    store_tile(out, [row, column], staged)


@gluon.jit(do_not_specialize=["rows", "scale_pitch"])
def _hopper_product(
    x_scales: gl.tensor,
    x: gl.tensor,
    weight: gl.tensor,
    out: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    scale_pitch: gl.tensor,
    BIASED: gl.constexpr,
    STAGES: gl.constexpr,
    BAND: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = x.block_type.shape[0]
    DEPTH: gl.constexpr = x.block_type.shape[1]
    HALF: gl.constexpr = weight.block_type.shape[0]
    COLUMNS: gl.constexpr = 2 * HALF
    WARPS: gl.constexpr = [gl.num_warps(), 1]
    # An instruction takes half of a tile's columns. Triton has none for 256 in int8.
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], WARPS, [16, HALF, DEPTH // 4])
    lefts = gl.allocate_shared_memory(x.dtype, [STAGES, ROWS, DEPTH], x.layout)
    rights = gl.allocate_shared_memory(x.dtype, [STAGES, 2 * HALF, DEPTH], weight.layout)
    staged = gl.allocate_shared_memory(out.dtype, [ROWS, HALF], out.layout)
    arrivals = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(arrivals.index(stage), count=1)
    sources, buffers = (x, weight), (lefts, rights, arrivals)
    counts = gl.cdiv(rows, ROWS), gl.cdiv(width, COLUMNS), gl.cdiv(depth, DEPTH)

    row, column = _corner(gl.program_id(0), counts, BAND)
    ahead = gl.program_id(0), gl.to_tensor(0), row, column
    for stage in gl.static_range(STAGES - 1):
        ahead = _fetch(ahead, stage, sources, buffers, counts, BAND)
    done = 0
    for tile in range(gl.program_id(0), counts[0] * counts[1], gl.num_programs(0)):
        total = gl.zeros((ROWS, 2 * HALF), gl.int32, LAYOUT)
        for _ in range(counts[2]):
            slot = done % STAGES
            mbarrier.wait(arrivals.index(slot), done // STAGES % 2)
            left, right = lefts.index(slot), rights.index(slot).permute((1, 0))
            running = hopper.warpgroup_mma(left, right, total, is_async=True)
            total = hopper.warpgroup_mma_wait(1, [running])
            barrier()  # every warp has read the step before, whose place is now free
            slot = (done + STAGES - 1) % STAGES
            ahead = _fetch(ahead, slot, sources, buffers, counts, BAND)
            done += 1
        row, column = _corner(tile, counts, BAND)
        row, column = row * ROWS, column * COLUMNS
        token = row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        row_scales = gl.load(x_scales + token, token < rows)
        total = hopper.warpgroup_mma_wait(0, [total])
        halves = total.reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
        for half in gl.static_range(2):
            start = column + half * HALF
            result = _finished(
                halves[half], row_scales, scales, bias, start, width, scale_pitch, LAYOUT, BIASED
            )
            _write(out, staged, row, start, result)
    tma.store_wait(0)


def hopper_product(
    launch: Launcher,
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (rows, depth), width = x.shape, len(weight)
    out = x.new_empty(rows, width, dtype=dtype)
    tiles = ceil_div(rows, _ROWS) * ceil_div(width, 2 * _HALF)
    launch(
        _hopper_product, (min(tiles, multiprocessors(x.device)), 1, 1), x_scales.contiguous(),
        Tiled(aligned(x), (_ROWS, _DEPTH)), Tiled(aligned(weight), (_HALF, _DEPTH)),
        Tiled(out, (_ROWS, _HALF)), scales.contiguous(), out if bias is None else bias.contiguous(),
        rows, width, depth, int(scales.numel() > 1),
        warps=8, BIASED=bias is not None, STAGES=4, BAND=8,
    )  # fmt: skip
    return out
