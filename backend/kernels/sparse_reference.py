"""What the kernels of block-sparse attention compute. Tensors are (heads, tokens, channels)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .launch import power_of_two

BLOCK = 128  # tokens


class Keys(NamedTuple):
    """Keys and values from `arrange`."""

    k: Tensor
    v: Tensor
    k_means: Tensor
    v_means: Tensor


class Choice(NamedTuple):
    """Which blocks of keys each block of queries sees. All see the last, which may not be full."""

    blocks: Tensor  # (heads, blocks of queries, count): distinct numbers of other blocks
    dense: int  # so many of the first blocks of queries see everything


def nearest(x: Tensor, centres: Tensor) -> Tensor:
    """For each token, the number of the centre that is closest to it."""
    x, centres = x.float(), centres.float()
    return torch.baddbmm(centres.square().sum(2)[:, None] / -2, x, centres.mT).argmax(2).short()


def arrange(x: Tensor, order: Tensor, group: int, copies: bool) -> tuple[Tensor | None, Tensor]:
    """The tokens in each head's `order`, if `copies`, and the mean of each `group` of those.

    Zeros fill the last block, and the channels up to a power of two.
    """
    tokens, width = x.shape[1:]
    padding = (0, max(power_of_two(width), 16) - width, 0, -tokens % BLOCK)
    copy = F.pad(x.take_along_dim(order[..., None], 1), padding)
    counts = (tokens - torch.arange(0, copy.shape[1], group, device=x.device)).clamp(1, group)
    means = copy.unflatten(1, (-1, group)).sum(2, dtype=torch.float32) / counts[:, None]
    return copy if copies else None, means.to(x.dtype)


def attend_blocks(
    q: Tensor, order: Tensor, keys: Keys, choice: Choice, scale: float, out: Tensor,
    on_hopper: bool = False,
) -> None:  # fmt: skip
    """Writes attention to `out`, whose heads lie side by side. Blocks of queries follow `order`.

    In a block of keys that a query does not see, each key and value counts as its group's mean.
    """
    heads, tokens, width = q.shape
    group, last = keys.k.shape[1] // keys.k_means.shape[1], (tokens - 1) // BLOCK
    for head in range(heads):
        k, v, k_means, v_means = (x[head * len(x) // heads, :, :width] for x in keys)
        for block, asked in enumerate(order[head].split(BLOCK)):
            seen = q.new_full((last,), block < choice.dense, dtype=torch.bool)
            seen[choice.blocks[head, block]] = True
            parts = [_seen_and_means(*it, seen, tokens) for it in ((k, k_means), (v, v_means))]
            bias = q.new_zeros(1, len(parts[0]))
            bias[:, : int((~seen).sum()) * BLOCK // group] = math.log(group)
            queries, some_keys, some_values = (x[None, None] for x in (q[head, asked], *parts))
            out[head, asked] = F.scaled_dot_product_attention(
                queries, some_keys, some_values, bias, scale=scale
            )[0, 0]


def _seen_and_means(x: Tensor, means: Tensor, seen: Tensor, tokens: int) -> Tensor:
    """The means come first."""
    blocks, means = (it.unflatten(0, (len(seen) + 1, -1))[:-1] for it in (x, means))
    parts = means[~seen].flatten(0, 1), blocks[seen].flatten(0, 1), x[len(seen) * BLOCK : tokens]
    return torch.cat(parts)
