"""Attention in which each block of queries sees only the blocks of keys that matter most to it.

Each head first sorts similar tokens into the same blocks. A block that is left out still counts,
through the means of its keys and values.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import Kernels
from ...kernels.launch import ceil_div
from ...kernels.sparse_reference import BLOCK, Choice, Keys, Tiling
from ...ops.attention_backends import Attention, AttentionBackend

_ROUNDS = 2  # of k-means
_KEY_GROUP, _QUERY_GROUP = 64, 32  # tokens that share a mean
_MOST_BYTES = 2**29  # of copies and scores; heads take turns to stay within it
_FOR_ANY_CARD = Tiling(128, 64, 8, 2)  # within the 99 KiB of shared memory of a consumer card
_FOR_HOPPER = Tiling(128, 128, 8, 3, copy_engine=True, overlapped=True)


def tiling_for(capability: tuple[int, int]) -> Tiling:
    return _FOR_HOPPER if capability == (9, 0) else _FOR_ANY_CARD


def work(tokens: int, picture: range, share: float) -> float:
    """As a share of dense attention's."""
    return 1 - (1 - share) * (len(picture) / tokens) ** 2


@dataclass(frozen=True)
class SparseAttention(AttentionBackend):
    """Among the tokens of the `picture`, each sees a `share`. All other pairs stay as they are."""

    kernels: Kernels
    share: float
    picture: range
    tiling: Tiling = _FOR_ANY_CARD

    name = "sparse"

    def run(self, call: Attention) -> Tensor:
        samples, heads, tokens, width = call.q.shape
        scale = width**-0.5 if call.scale is None else call.scale
        out = call.q.new_empty(samples, tokens, heads, width).transpose(1, 2)
        sharing, at_once = heads // call.k.shape[1], _heads_at_once(call)
        for q, k, v, result in zip(*call[:3], out, strict=True):
            turns = (q.split(at_once * sharing), k.split(at_once), v.split(at_once))
            for turn in zip(*turns, result.split(at_once * sharing), strict=True):
                self._attend(*turn, scale)
        return out

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> None:
        kernels, order = self.kernels, self._order(k)
        (k, k_means), (v, v_means) = (kernels.arrange(x, order, _KEY_GROUP, True) for x in (k, v))
        if len(q) > len(k):
            order = order[:, None].expand(-1, len(q) // len(k), -1).flatten(0, 1)
        q_means = kernels.arrange(q, order, _QUERY_GROUP, False)[1]
        choice = self._choose(q_means, k_means, scale, self._dense_blocks(q))
        keys = Keys(k, v, k_means, v_means)
        kernels.attend_blocks(q, order, keys, choice, scale, out, self.tiling)

    def _dense_blocks(self, x: Tensor) -> int:
        return ceil_div(x.shape[1] - len(self.picture), BLOCK)

    def _order(self, k: Tensor) -> Tensor:
        """The tokens that stay dense, and then the others by their keys' clusters."""
        start, stop, order = self.picture.start, self.picture.stop, None
        centres = k[:, start:stop:BLOCK]
        for _ in range(_ROUNDS):
            if order is not None:
                means = self.kernels.arrange(k, order, BLOCK, False)[1]
                centres = means[:, self._dense_blocks(k) :, : k.shape[2]]
            clusters = self.kernels.nearest(k, centres)
            clusters[:, :start] = clusters[:, stop:] = -1
            order = clusters.argsort(stable=True)
        assert order is not None
        return order

    def _choose(self, q_means: Tensor, k_means: Tensor, scale: float, dense: int) -> Choice:
        heads, blocks = len(q_means), k_means.shape[1] * _KEY_GROUP // BLOCK
        asked = q_means.float().mul_(scale).view(len(k_means), -1, q_means.shape[2])
        shares = (asked @ k_means[:, : -BLOCK // _KEY_GROUP].float().mT).softmax(2)
        weights = shares.view(heads, blocks, BLOCK // _QUERY_GROUP, blocks - 1, -1).sum((2, 4))
        # A mean hides that a token attends to itself, so each block also sees its own keys.
        weights.diagonal(dim1=1, dim2=2).fill_(2 * BLOCK)
        weights[..., :dense] = math.inf
        count = dense + max(round(self.share * (blocks - dense)) - 1, 1)
        best = weights.argsort(dim=2, descending=True, stable=True)[..., :count]
        return Choice(best.sort().values, dense)  # in one order, programs share keys in the cache


def _heads_at_once(call: Attention) -> int:
    """Of the keys' heads, in turns of about one size."""
    _, heads, tokens, _ = call.k.shape
    scores = call.q.shape[1] // heads * tokens**2 // (_KEY_GROUP * _QUERY_GROUP)
    each = 2 * call.k[0, 0].nbytes + 2 * scores * torch.float32.itemsize
    return ceil_div(heads, ceil_div(heads * each, _MOST_BYTES))
