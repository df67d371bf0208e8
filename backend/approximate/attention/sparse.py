"""Attention in which each block of queries sees only the blocks of keys that matter most to it.

Each head first sorts similar tokens into the same blocks. A block that is left out still counts,
through the means of its keys and values.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...kernels import Kernels
from ...kernels.launch import ceil_div
from ...kernels.sparse_reference import BLOCK, Choice, Keys
from ...ops.attention_backends import Attention, AttentionBackend

_SAMPLED = 32  # tokens of each block, from which the clusters are found
_KEY_GROUP, _QUERY_GROUP = 64, 32  # tokens that share a mean
_MOST_BYTES = 2**29  # of copies and scores; heads take turns to stay within it


def work(tokens: int, picture: range, share: float) -> float:
    """As a share of dense attention's."""
    return 1 - (1 - share) * (len(picture) / tokens) ** 2


@dataclass(frozen=True)
class SparseAttention(AttentionBackend):
    """Among the tokens of the `picture`, each sees a `share`. All other pairs stay as they are."""

    kernels: Kernels
    share: float
    picture: range
    on_hopper: bool = False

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

    def try_out(
        self, dtype: torch.dtype, width: int, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Its result and the right one, where a block's keys are equal and so means are exact."""
        generator = torch.Generator("cpu").manual_seed(0)
        noise = torch.randn(3, 1, 1, 5 * BLOCK, width, generator=generator, device="cpu")
        q, k, v = noise.to(dtype)
        k, v = (x[:, :, :5].repeat_interleave(BLOCK, 2) for x in (k, v))
        expected = (q.float() @ k.float().mT * width**-0.5).softmax(3) @ v.float()
        call = Attention(q.to(device), k.to(device), v.to(device))
        return replace(self, picture=range(5 * BLOCK)).run(call).cpu(), expected.to(dtype)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> None:
        kernels, order = self.kernels, self._order(k)
        (k, k_means), (v, v_means) = (kernels.arrange(x, order, _KEY_GROUP, True) for x in (k, v))
        if len(q) > len(k):
            order = order[:, None].expand(-1, len(q) // len(k), -1).flatten(0, 1)
        q_means = kernels.arrange(q, order, _QUERY_GROUP, False)[1]
        dense = ceil_div(q.shape[1] - len(self.picture), BLOCK)
        choice = self._choose(q_means, k_means, scale, dense)
        keys = Keys(k, v, k_means, v_means)
        kernels.attend_blocks(q, order, keys, choice, scale, out, self.on_hopper)

    def _order(self, k: Tensor) -> Tensor:
        """The tokens that stay dense, and then the others by their keys' clusters."""
        start, stop, kernels = self.picture.start, self.picture.stop, self.kernels
        seeds, sample = k[:, start:stop:BLOCK], k[:, start : stop : BLOCK // _SAMPLED]
        # One round of k-means on a sample, with clusters of one size. More rounds gained nothing.
        order = kernels.nearest(sample, seeds).argsort(stable=True)
        means = kernels.arrange(sample, order, _SAMPLED, False)[1]
        clusters = kernels.nearest(k, means[:, : seeds.shape[1], : k.shape[2]])
        clusters[:, :start] = clusters[:, stop:] = -1
        return clusters.argsort(stable=True)

    def _choose(self, q_means: Tensor, k_means: Tensor, scale: float, dense: int) -> Choice:
        heads, blocks = len(q_means), k_means.shape[1] * _KEY_GROUP // BLOCK
        asked = q_means.float().mul_(scale).view(len(k_means), -1, q_means.shape[2])
        shares = (asked @ k_means[:, : -BLOCK // _KEY_GROUP].float().mT).softmax(2)
        shares = shares.view(heads, blocks, BLOCK // _QUERY_GROUP, -1).sum(2)
        weights = shares.unflatten(2, (blocks - 1, -1)).sum(3)
        # A mean hides that a token attends to itself, so each block also sees its own keys.
        weights.diagonal(dim1=1, dim2=2).fill_(2 * BLOCK)
        weights[..., :dense] = math.inf
        count = dense + max(round(self.share * (blocks - dense)) - 1, 1)
        return Choice(weights.topk(min(count, blocks - 1), sorted=False).indices, dense)


def _heads_at_once(call: Attention) -> int:
    """Of the keys' heads, in turns of about one size."""
    _, heads, tokens, _ = call.k.shape
    scores = call.q.shape[1] // heads * tokens**2 // (_KEY_GROUP * _QUERY_GROUP)
    each = 2 * call.k[0, 0].nbytes + 2 * scores * torch.float32.itemsize
    return ceil_div(heads, ceil_div(heads * each, _MOST_BYTES))
