"""Attention to a prompt, whose keys all fit one tile. The libraries' kernels expect many more."""

import math

import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, power_of_two
from .reference import MOST_KEYS

_QUERIES = 64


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
    ALL_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    heads, sample = tl.num_programs(1), tl.program_id(2).to(tl.int64)
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    key, member = tl.arange(0, KEYS), tl.arange(0, ALL_WIDTH)[None, :]
    asked, given = (query < queries) & (member < WIDTH), (key[:, None] < keys) & (member < WIDTH)
    channel = tl.program_id(1) * WIDTH + member
    query_row, key_row = sample * queries + query, sample * keys + key[:, None]
    values = tl.load(v + key_row * v_pitch + channel, given, other=0.0)
    scores = tl.dot(
        tl.load(q + query_row * q_pitch + channel, asked, other=0.0),
        tl.load(k + key_row * k_pitch + channel, given, other=0.0).T,
    )
    scores = tl.where(key[None, :] < keys, scores * scale, -float("inf"))
    shares = tl.exp2(scores - tl.max(scores, 1)[:, None])
    result = tl.dot(shares.to(values.dtype), values) / tl.sum(shares, 1)[:, None]
    tl.store(out + query_row * heads * WIDTH + channel, result.to(values.dtype), asked)


def attend(launch: Launcher, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    (samples, queries, heads, width), keys = q.shape, k.shape[1]
    if keys > MOST_KEYS:
        raise ValueError(f"this kernel takes {MOST_KEYS} keys, not {keys}")
    q, k, v = map(_in_rows, (q, k, v))
    out = q.new_empty(q.shape)
    launch(
        _attend, (-(-queries // _QUERIES), heads, samples), q, k, v, out,
        q.stride(1), k.stride(1), v.stride(1), queries, keys, scale * math.log2(math.e),
        WIDTH=width, ALL_WIDTH=max(power_of_two(width), 16), QUERIES=_QUERIES, KEYS=MOST_KEYS,
    )  # fmt: skip
    return out


def _in_rows(x: Tensor) -> Tensor:
    """Each token's heads lie in one row, and the rows of all samples are evenly spaced."""
    _, tokens, _, width = x.shape
    even = x.stride() == (tokens * x.stride(1), x.stride(1), width, 1)
    return x if even else x.new_empty(x.shape).copy_(x)
