"""The RMS norm of queries or keys and their rotary embedding, in one pass.

A program takes all heads of one token, so it reads matrices that they share once.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, dense_rows, power_of_two


@triton.jit
def _halves(pair: tl.tensor, PAIRS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The channels of each pair. Those that are not rotated make up the last pairs."""
    if 2 * PAIRS == WIDTH:
        low, high = pair, pair + PAIRS
    else:
        low = pair + tl.where(pair < PAIRS, 0, PAIRS)
        high = pair + tl.where(pair < PAIRS, PAIRS, WIDTH // 2)
    return low, high


@triton.jit
def _load_pairs(
    heads: tl.tensor,
    used: tl.tensor,
    HALVES: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALL_PAIRS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """`heads` is a column of pointers."""
    if HALVES:
        pair = tl.arange(0, ALL_PAIRS)[None, :]
        at_low, at_high = _halves(pair, PAIRS, WIDTH)
        low = tl.load(heads + at_low, used & (pair < WIDTH // 2), other=0.0)
        high = tl.load(heads + at_high, used & (pair < WIDTH // 2), other=0.0)
    else:
        channel = tl.arange(0, 2 * ALL_PAIRS)[None, :]
        both = tl.load(heads + channel, used & (channel < WIDTH), other=0.0)
        low, high = both.reshape(both.shape[0], ALL_PAIRS, 2).split()
    return low.to(tl.float32), high.to(tl.float32)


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
    IN_PLACE: tl.constexpr,
    NORMED: tl.constexpr,  # how many channels share a norm
    HALVES: tl.constexpr,
    PAIRS: tl.constexpr,  # that are rotated
    SHARED: tl.constexpr,  # whether all heads have the same matrices
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    ALL_PAIRS: tl.constexpr,
) -> None:
    token, sample = tl.program_id(0), tl.program_id(1)
    head, alone = tl.arange(0, ALL_HEADS)[:, None], tl.arange(0, 1)[:, None]
    # Asked for first, so that it arrives during the norm. A remainder in 64 bits would be slow.
    place = sample % matrix_samples * matrix_tokens + (first + token) % matrix_tokens
    owner, entry = alone if SHARED else head, tl.arange(0, 4 * ALL_PAIRS)[None, :]
    matrices += (place.to(tl.int64) * (1 if SHARED else HEADS) + owner) * 4 * PAIRS
    matrix = tl.load(matrices + entry, (owner < HEADS) & (entry < 4 * PAIRS))
    token, sample = token.to(tl.int64), sample.to(tl.int64)
    x += sample * sample_stride + token * token_stride + head.to(tl.int64) * head_stride
    low, high = _load_pairs(x, head < HEADS, HALVES, PAIRS, WIDTH, ALL_PAIRS)
    if NORMED:
        squares = tl.sum(low * low + high * high, 1)[:, None]
        inverse = tl.rsqrt((squares if NORMED == WIDTH else tl.sum(squares)) / NORMED + eps)
        row = alone if NORMED == WIDTH else head
        gains = _load_pairs(weight + row * WIDTH, row < HEADS, HALVES, PAIRS, WIDTH, ALL_PAIRS)
        low, high = low * inverse * gains[0], high * inverse * gains[1]
    of_low, of_high = matrix.reshape(owner.shape[0], ALL_PAIRS, 2, 2).split()
    of_low, of_high = of_low.to(tl.float32).split(), of_high.to(tl.float32).split()
    pair = tl.arange(0, ALL_PAIRS)[None, :]
    low, high = (
        tl.where(pair < PAIRS, of_low[0] * low + of_high[0] * high, low).to(out.dtype.element_ty),
        tl.where(pair < PAIRS, of_low[1] * low + of_high[1] * high, high).to(out.dtype.element_ty),
    )
    if IN_PLACE:
        tl.debug_barrier()  # several warps may have to read one channel
        out = x
    else:
        out += ((sample * tokens + first + token) * HEADS + head) * WIDTH
    if HALVES:
        at_low, at_high = _halves(pair, PAIRS, WIDTH)
        tl.store(out + at_low, low, (head < HEADS) & (pair < WIDTH // 2))
        tl.store(out + at_high, high, (head < HEADS) & (pair < WIDTH // 2))
    else:
        channel = tl.arange(0, 2 * ALL_PAIRS)[None, :]
        both = tl.join(low, high).reshape(ALL_HEADS, 2 * ALL_PAIRS)
        tl.store(out + channel, both, (head < HEADS) & (channel < WIDTH))


def rope(
    launch: Launcher,
    parts: Sequence[Tensor],
    weights: Sequence[Tensor],
    eps: float,
    matrices: Tensor,
    halves: bool = False,
) -> Tensor:
    samples, _, heads, width = parts[0].shape
    out = parts[0].new_empty(samples, sum(part.shape[1] for part in parts), heads, width)
    _write(launch, [*map(dense_rows, parts)], weights, eps, matrices, halves, out)
    return out


def rope_in_place(
    launch: Launcher,
    x: Tensor,
    weights: Sequence[Tensor],
    eps: float,
    matrices: Tensor,
    halves: bool,
) -> None:
    if dense_rows(x) is x:
        _write(launch, [x], weights, eps, matrices, halves, x)
    else:
        x.copy_(rope(launch, [x], weights, eps, matrices, halves))


def _write(
    launch: Launcher, parts: Sequence[Tensor], weights: Sequence[Tensor], eps: float,
    matrices: Tensor, halves: bool, out: Tensor,
) -> None:  # fmt: skip
    samples, tokens, heads, width = out.shape
    first, matrices = 0, matrices.contiguous()
    tile = power_of_two(heads), power_of_two(width // 2)
    for index, part in enumerate(parts):
        launch(
            _rope, (part.shape[1], samples, 1), part, out,
            weights[index].contiguous() if weights else part, matrices,
            *part.stride()[:3], first, tokens, *matrices.shape[:2], float(eps),
            warps=8 if tile[0] * tile[1] > 2048 else 4, IN_PLACE=out is part,
            NORMED=weights[index].numel() if weights else 0, HALVES=halves,
            PAIRS=matrices.shape[3], SHARED=matrices.shape[2] == 1,
            HEADS=heads, WIDTH=width, ALL_HEADS=tile[0], ALL_PAIRS=tile[1],
        )  # fmt: skip
        first += part.shape[1]
