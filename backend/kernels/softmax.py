"""The middle of attention with one wide head, between two ordinary matrix products.

The fused attention kernels are slow at 512 channels a head, where those products are not.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher

_BLOCK, _WARPS = 8192, 16  # few rows at a time, so that the second pass finds its row in the cache


@triton.jit(do_not_specialize=["keys", "scale"])
def _softmax(
    scores: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    width: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores += row * width
    weights += row * width
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    block = keys * 0
    while block * BLOCK < width:
        key = block * BLOCK + tl.arange(0, BLOCK)
        score = tl.load(scores + key, key < width, other=0.0)
        peaks = tl.maximum(peaks, tl.where(key < keys, score, float("-inf")))
        block += 1
    peak, total = tl.max(peaks), tl.zeros((BLOCK,), tl.float32)
    while block > 0:
        block -= 1
        key = block * BLOCK + tl.arange(0, BLOCK)
        score = tl.load(scores + key, key < width, other=0.0)
        weight = tl.exp(tl.where(key < keys, (score - peak) * scale, float("-inf")))
        rounded = weight.to(weights.dtype.element_ty)
        tl.store(weights + key, rounded, key < width)
        total += rounded.to(tl.float32)
    tl.store(totals + row, tl.sum(total))


def softmax(
    launch: Launcher, scores: Tensor, keys: int, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scores = scores.contiguous()
    rows, width = scores.shape
    weights, totals = torch.empty_like(scores, dtype=dtype), scores.new_empty(rows, 1)
    launch(
        _softmax, (rows, 1, 1), scores, weights, totals, width, keys, float(scale),
        warps=_WARPS, BLOCK=_BLOCK,
    )  # fmt: skip
    return weights, totals
