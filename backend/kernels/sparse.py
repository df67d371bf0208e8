"""The kernels of block-sparse attention. Tensors are (heads, tokens, channels)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .driver import Tiled
from .launch import Launcher, ceil_div, dense_rows, power_of_two
from .sparse_reference import BLOCK, Choice, Keys

_CENTRES_AT_ONCE = 64
_KEYS_AT_ONCE = 64  # within the 99 KiB of shared memory that consumer cards give a program


@triton.jit
def _tokens(
    head: tl.tensor, token: tl.tensor, pitch: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr,
    ALL_WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    channel = tl.arange(0, ALL_WIDTH)[None, :]
    given = exists[:, None] & (channel < WIDTH)
    return tl.load(head + token.to(tl.int64)[:, None] * pitch + channel, given, other=0.0)


@triton.jit(do_not_specialize=["tokens", "count"])
def _nearest(
    x: tl.tensor,
    centres: tl.tensor,
    squares: tl.tensor,
    out: tl.tensor,
    head_pitch: tl.tensor,
    pitch: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ALL_WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    CENTRES: tl.constexpr,
) -> None:
    head = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    values = _tokens(x + head * head_pitch, token, pitch, token < tokens, WIDTH, ALL_WIDTH)
    centres += head * count * WIDTH
    best = tl.full((TOKENS, CENTRES), -float("inf"), tl.float32)
    starts = tl.zeros((TOKENS, CENTRES), tl.int32)
    for start in range(0, count, CENTRES):
        number = start + tl.arange(0, CENTRES)
        some = _tokens(centres, number, WIDTH, number < count, WIDTH, ALL_WIDTH)
        halves = tl.load(squares + head * count + number, number < count, other=float("inf")) / 2
        closeness = tl.dot(values, some.T, input_precision="ieee") - halves[None, :]
        starts = tl.where(closeness > best, start, starts)
        best = tl.maximum(best, closeness)
    numbers = starts + tl.arange(0, CENTRES)[None, :]
    found = tl.min(tl.where(best == tl.max(best, 1)[:, None], numbers, count - 1), 1)
    tl.store(out + head * tokens + token, found.to(tl.int16), token < tokens)


def nearest(launch: Launcher, x: Tensor, centres: Tensor) -> Tensor:
    (heads, tokens, width), x = x.shape, dense_rows(x)
    out = x.new_empty(heads, tokens, dtype=torch.int16)
    centres = centres.contiguous()
    launch(
        _nearest, (ceil_div(tokens, BLOCK), heads, 1), x, centres, centres.float().square().sum(2),
        out, x.stride(0), x.stride(1), tokens, centres.shape[1], warps=8, stages=2, WIDTH=width,
        ALL_WIDTH=_padded(width), TOKENS=BLOCK, CENTRES=_CENTRES_AT_ONCE,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _arrange(
    x: tl.tensor,
    order: tl.tensor,
    copy: tl.tensor,
    means: tl.tensor,
    head_pitch: tl.tensor,
    pitch: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ALL_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    COPIES: tl.constexpr,
) -> None:
    head, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * GROUP
    place, channel = first + tl.arange(0, GROUP), tl.arange(0, ALL_WIDTH)
    token = tl.load(order + head * tokens + place, place < tokens, other=0)
    values = _tokens(x + head * head_pitch, token, pitch, place < tokens, WIDTH, ALL_WIDTH)
    group = head * tl.num_programs(0) + tl.program_id(0)
    if COPIES:
        row = group * GROUP + tl.arange(0, GROUP)
        tl.store(copy + row[:, None] * ALL_WIDTH + channel[None, :], values)
    mean = tl.sum(values.to(tl.float32), 0) / tl.maximum(tl.minimum(tokens - first, GROUP), 1)
    tl.store(means + group * ALL_WIDTH + channel, mean.to(values.dtype))


def arrange(
    launch: Launcher, x: Tensor, order: Tensor, group: int, copies: bool
) -> tuple[Tensor | None, Tensor]:
    (heads, tokens, width), x = x.shape, dense_rows(x)
    places = ceil_div(tokens, BLOCK) * BLOCK
    means = x.new_empty(heads, places // group, _padded(width))
    copy = x.new_empty(heads, places, _padded(width)) if copies else None
    launch(
        _arrange, (places // group, heads, 1), x, order.contiguous(),
        means if copy is None else copy, means, x.stride(0), x.stride(1), tokens,
        warps=max(group // 16, 1), WIDTH=width, ALL_WIDTH=_padded(width), GROUP=group,
        COPIES=copies,
    )  # fmt: skip
    return copy, means


@triton.jit
def _tile(source: tl.tensor, row: tl.tensor, KEYS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    inside = tl.arange(0, KEYS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(source + row.to(tl.int64) * WIDTH + inside)


@triton.jit
def _absorb(
    products: tl.tensor, scale: tl.tensor, values: tl.tensor, most: tl.tensor, total: tl.tensor,
    result: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """One tile's part in a running softmax, in base 2."""
    new_most = tl.maximum(most, tl.max(products, 1) * scale)
    shares, kept = tl.exp2(products * scale - new_most[:, None]), tl.exp2(most - new_most)
    result = tl.dot(shares.to(values.dtype), values, result * kept[:, None], input_precision="ieee")
    return new_most, total * kept + tl.sum(shares, 1), result


@triton.jit(do_not_specialize=["tokens", "count", "dense", "sharing", "scale"])
def _attend_blocks(
    q: tl.tensor,
    order: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_means: tl.tensor,
    v_means: tl.tensor,
    chosen: tl.tensor,
    left_out: tl.tensor,
    out: tl.tensor,
    head_pitch: tl.tensor,
    pitch: tl.tensor,
    out_pitch: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    dense: tl.tensor,
    sharing: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    ALL_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = BLOCK // KEYS
    GROUPS: tl.constexpr = BLOCK // GROUP
    head, block = tl.program_id(1).to(tl.int64), tl.program_id(0)
    blocks, key = tl.cdiv(tokens, BLOCK), tl.arange(0, KEYS)
    last, first_block = blocks - 1, tl.program_id(1) // sharing * blocks
    place = block * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(order + head * tokens + place, place < tokens, other=0)
    asked = _tokens(q + head * head_pitch, token, pitch, place < tokens, WIDTH, ALL_WIDTH)
    most = tl.full((BLOCK,), -1e30, tl.float32)  # finite, since a whole tile may be hidden
    total, result = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, ALL_WIDTH), tl.float32)

    is_sparse = block >= dense
    chosen += (head * blocks + block) * count
    steps = tl.where(is_sparse, count, last) * TILES
    coming = tl.load(chosen, is_sparse & (steps > 0), other=0)
    for step in range(steps):
        number = tl.where(is_sparse, coming, step // TILES)
        # It is read a step early, so that the loads that depend on it can be too.
        coming = tl.load(chosen + (step + 1) // TILES, is_sparse & (step + 1 < steps), other=0)
        row = (first_block + number) * BLOCK + step % TILES * KEYS
        keys = _tile(k, row, KEYS, ALL_WIDTH)
        products = tl.dot(asked, keys.T, input_precision="ieee")
        values = _tile(v, row, KEYS, ALL_WIDTH)
        most, total, result = _absorb(products, scale, values, most, total, result)

    for start in tl.range(last * BLOCK, tokens, KEYS, num_stages=1):
        keys = _tile(k, first_block * BLOCK + start, KEYS, ALL_WIDTH)
        products = tl.dot(asked, keys.T, input_precision="ieee")
        products = tl.where((start + key < tokens)[None, :], products, -float("inf"))
        values = _tile(v, first_block * BLOCK + start, KEYS, ALL_WIDTH)
        most, total, result = _absorb(products, scale, values, most, total, result)

    left_out += (head * blocks + block) * last
    for start in range(0, tl.where(is_sparse, last * GROUPS, 0), KEYS):
        owner = (start + key) // GROUPS
        weight = tl.load(left_out + owner, owner < last, other=-float("inf"))
        keys = _tile(k_means, first_block * GROUPS + start, KEYS, ALL_WIDTH)
        scores = tl.dot(asked, keys.T, input_precision="ieee") * scale + weight[None, :]
        values = _tile(v_means, first_block * GROUPS + start, KEYS, ALL_WIDTH)
        most, total, result = _absorb(scores, 1.0, values, most, total, result)

    channel = tl.arange(0, ALL_WIDTH)[None, :]
    out += head * WIDTH + token.to(tl.int64)[:, None] * out_pitch + channel
    inside = (place < tokens)[:, None] & (channel < WIDTH)
    tl.store(out, (result / total[:, None]).to(asked.dtype), inside)


def attend_blocks(
    launch: Launcher, q: Tensor, order: Tensor, keys: Keys, choice: Choice, scale: float,
    out: Tensor, on_hopper: bool,
) -> None:  # fmt: skip
    (heads, tokens, width), (key_heads, places, _) = q.shape, keys.k.shape
    blocks, group = places // BLOCK, places // keys.k_means.shape[1]
    left_out = q.new_full((heads, blocks, blocks - 1), math.log2(group), dtype=torch.float32)
    left_out.scatter_(2, choice.blocks, -math.inf)
    sources: list[Any] = [x.flatten(0, 1) for x in keys]
    if on_hopper and width > 32 and width % 16 == 0:
        from . import hopper_sparse  # Gluon, which no other card needs

        if q.data_ptr() % 16 or q.stride(2) != 1 or q.stride(0) % 8 or q.stride(1) % 8:
            q = q.new_empty(q.shape).copy_(q)  # it reads 16 bytes at a time
        kernel, form = hopper_sparse.attend_blocks, {"warps": 4, "STAGES": 3}
        sources = [Tiled(x, (BLOCK, x.shape[1])) for x in sources]
    else:
        q, kernel, form = dense_rows(q), _attend_blocks, {"warps": 8, "KEYS": _KEYS_AT_ONCE}
        # The last tile of means reaches beyond the last head's.
        sources[2:] = [F.pad(x, (0, 0, 0, _KEYS_AT_ONCE)) for x in sources[2:]]
    launch(
        kernel, (blocks, heads, 1), q, order.contiguous(), *sources, choice.blocks.int(), left_out,
        out, q.stride(0), q.stride(1), out.stride(1), tokens, choice.blocks.shape[2], choice.dense,
        heads // key_heads, scale * math.log2(math.e), WIDTH=width, ALL_WIDTH=_padded(width),
        BLOCK=BLOCK, GROUP=group, **form,
    )  # fmt: skip


def _padded(width: int) -> int:
    return max(power_of_two(width), 16)
