"""The RMS norm of queries or keys and their rotary embedding, in one pass.

A program takes all heads of one token, so it reads that token's matrices once.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, dense_rows, power_of_two


@triton.jit(do_not_specialize=["first", "tokens", "matrix_samples", "matrix_tokens", "eps"])
def _rope(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    matrices: tl.tensor,
    sample_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    matrix_samples: tl.tensor,
    matrix_tokens: tl.tensor,
    eps: tl.tensor,
    NORMED: tl.constexpr,  # how many channels share a norm
    HALVES: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    ALL_WIDTH: tl.constexpr,
) -> None:
    token, sample = tl.program_id(0), tl.program_id(1)
    # Asked for first, so that it arrives during the norm. A remainder in 64 bits would be slow.
    place = sample % matrix_samples * matrix_tokens + (first + token) % matrix_tokens
    entry = tl.arange(0, 2 * ALL_WIDTH)
    matrix = tl.load(matrices + place.to(tl.int64) * 2 * WIDTH + entry, entry < 2 * WIDTH)
    token, sample = token.to(tl.int64), sample.to(tl.int64)
    head, channel = tl.arange(0, ALL_HEADS)[:, None], tl.arange(0, ALL_WIDTH)[None, :]
    present = channel < WIDTH
    if HALVES:  # the two channels of a pair become neighbours in the tile
        channel = channel // 2 + channel % 2 * (WIDTH // 2)
    used = (head < HEADS) & present
    x += sample * sample_stride + token * token_stride
    value = tl.load(x + head.to(tl.int64) * head_stride + channel, used, other=0.0).to(tl.float32)
    if NORMED == WIDTH:
        value *= tl.rsqrt(tl.sum(value * value, 1) / NORMED + eps)[:, None]
        value *= tl.load(weight + channel, present).to(tl.float32)
    elif NORMED:
        value *= tl.rsqrt(tl.sum(value * value) / NORMED + eps)
        value *= tl.load(weight + head * WIDTH + channel, used).to(tl.float32)
    of_even, of_odd = matrix.to(tl.float32).reshape(1, ALL_WIDTH // 2, 2, 2).split()
    even, odd = value.reshape(ALL_HEADS, ALL_WIDTH // 2, 1, 2).split()
    rotated = (of_even * even + of_odd * odd).reshape(ALL_HEADS, ALL_WIDTH)
    out += ((sample * tokens + first + token) * HEADS + head) * WIDTH + channel
    tl.store(out, rotated.to(x.dtype.element_ty), used)


def rope(
    launch: Launcher,
    parts: Sequence[Tensor],
    weights: Sequence[Tensor],
    eps: float,
    matrices: Tensor,
    halves: bool = False,
) -> Tensor:
    samples, _, heads, width = parts[0].shape
    tokens, first = sum(part.shape[1] for part in parts), 0
    out, matrices = parts[0].new_empty(samples, tokens, heads, width), matrices.contiguous()
    tile = power_of_two(heads), power_of_two(width)
    for index, part in enumerate(map(dense_rows, parts)):
        launch(
            _rope, (part.shape[1], samples, 1), part, out,
            weights[index].contiguous() if weights else part, matrices,
            *part.stride()[:3], first, tokens, *matrices.shape[:2], float(eps),
            warps=8 if tile[0] * tile[1] > 4096 else 4,
            NORMED=weights[index].numel() if weights else 0,
            HALVES=halves, HEADS=heads, WIDTH=width, ALL_HEADS=tile[0], ALL_WIDTH=tile[1],
        )  # fmt: skip
        first += part.shape[1]
    return out
