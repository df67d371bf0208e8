"""Attention for what the libraries' kernels suit badly: a prompt's few keys, and odd head sizes.

A head is taken in two parts, each a power of two: 80 channels are 64 and 16, not 128.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, power_of_two

#: Queries and keys at a time, warps and stages.
_FEW_KEYS, _MANY_KEYS = (64, 128, 4, 1), (128, 64, 8, 3)


@triton.jit
def _channels(
    rows: tl.tensor, used: tl.tensor, FROM: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    channel = FROM + tl.arange(0, COUNT)[None, :]
    return tl.load(rows + channel, used & (channel < WIDTH), other=0.0)


@triton.jit
def _take_keys(
    state: tl.tuple,
    q_main: tl.tensor,
    q_rest: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    used: tl.tensor,
    scale: tl.tensor,
    LAST: tl.constexpr,
    WIDTH: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
) -> tl.tuple:
    """The largest score so far, the sum of the shares, and both parts of the result."""
    most, total, main, rest = state
    scores = tl.dot(q_main, _channels(k, used, 0, MAIN, WIDTH).T)
    if REST:
        scores = tl.dot(q_rest, _channels(k, used, MAIN, REST, WIDTH).T, scores)
    if LAST:
        scores = tl.where(used.T, scores, -float("inf"))
    top = tl.maximum(most, tl.max(scores, 1)[:, None] * scale)
    shares, fading = tl.exp2(scores * scale - top), tl.exp2(most - top)
    total = total * fading + tl.sum(shares, 1)[:, None]
    shares = shares.to(q_main.dtype)
    main = tl.dot(shares, _channels(v, used, 0, MAIN, WIDTH), main * fading)
    if REST:
        rest = tl.dot(shares, _channels(v, used, MAIN, REST, WIDTH), rest * fading)
    return top, total, main, rest


@triton.jit(do_not_specialize=["queries", "keys", "scale"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    q_pitch: tl.tensor,
    k_pitch: tl.tensor,
    v_pitch: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    LOOP: tl.constexpr,
) -> None:
    head, sample = tl.program_id(1), tl.program_id(2).to(tl.int64)
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    key, asked = tl.arange(0, KEYS)[:, None], query < queries
    q += (sample * queries + query) * q_pitch + head * WIDTH
    k += sample * keys * k_pitch + head * WIDTH
    v += sample * keys * v_pitch + head * WIDTH
    q_main = _channels(q, asked, 0, MAIN, WIDTH)
    q_rest = _channels(q, asked, MAIN, REST if REST else 16, WIDTH)
    total = tl.zeros((QUERIES, 1), tl.float32)
    main, rest = tl.zeros(q_main.shape, tl.float32), tl.zeros(q_rest.shape, tl.float32)
    state = total - float("inf"), total, main, rest
    before_last = (keys - 1) // KEYS * KEYS
    if LOOP:
        for _ in range(0, before_last, KEYS):
            state = _take_keys(
                state, q_main, q_rest, k + key * k_pitch, v + key * v_pitch, key >= 0, scale,
                False, WIDTH, MAIN, REST,
            )  # fmt: skip
            k += KEYS * k_pitch
            v += KEYS * v_pitch
    state = _take_keys(
        state, q_main, q_rest, k + key * k_pitch, v + key * v_pitch, key < keys - before_last,
        scale, True, WIDTH, MAIN, REST,
    )  # fmt: skip
    total, main, rest = state[1], state[2], state[3]
    out += ((sample * queries + query) * tl.num_programs(1) + head) * WIDTH
    channel = tl.arange(0, MAIN)[None, :]
    tl.store(out + channel, (main / total).to(q_main.dtype), asked & (channel < WIDTH))
    if REST:
        channel = MAIN + tl.arange(0, REST)[None, :]
        tl.store(out + channel, (rest / total).to(q_main.dtype), asked & (channel < WIDTH))


def attend(launch: Launcher, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    if launch.is_new(attend, q.device, q.dtype, q.shape[2:]):
        for keys in (2, _FEW_KEYS[1] + 1):
            sample = q.new_zeros(1, keys, *q.shape[2:])
            attend(launch, sample, sample, sample, scale)
    (samples, queries, heads, width), keys = q.shape, k.shape[1]
    q, k, v = map(_in_rows, (q, k, v))
    out, main = q.new_empty(q.shape), max(1 << (width.bit_length() - 1), 16)
    at_once = keys <= _FEW_KEYS[1]
    tile_queries, tile_keys, warps, stages = _FEW_KEYS if at_once else _MANY_KEYS
    launch(
        _attend, (-(-queries // tile_queries), heads, samples), q, k, v, out,
        q.stride(1), k.stride(1), v.stride(1), queries, keys, scale * math.log2(math.e),
        warps=warps, stages=stages,
        WIDTH=width, MAIN=main, REST=max(power_of_two(width - main), 16) if width > main else 0,
        QUERIES=tile_queries, KEYS=tile_keys, LOOP=not at_once,
    )  # fmt: skip
    return out


def _in_rows(x: Tensor) -> Tensor:
    """Each token's heads lie in one row, and the rows of all samples are evenly spaced."""
    _, tokens, _, width = x.shape
    even = x.stride() == (tokens * x.stride(1), x.stride(1), width, 1)
    return x if even else x.new_empty(x.shape).copy_(x)
