"""Attention with a single head as wide as the feature map, in bounded memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import Kernels

_ALIGNMENT = 16  # tokens; other counts put the products on slow kernels
_MOST_QUERIES, _FEWEST_QUERIES = 4096, 64  # at a time
_BYTES_A_SCORE = 6


def attend(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor, room: float) -> Tensor:
    """`x` is (items, tokens, channels), and is overwritten. `weight` makes queries, keys, values.

    Scores stay in fp32, as in the fused kernels: a trained VAE's are too large for 16 bits.
    """
    _, tokens, channels = x.shape
    if not x.is_cuda or x.dtype.itemsize > 2:
        q, k, v = F.linear(x, weight, bias)[:, None].chunk(3, -1)
        return x.copy_(F.scaled_dot_product_attention(q, k, v)[:, 0])
    padding = -tokens % _ALIGNMENT
    fitting = int(min(room / (_BYTES_A_SCORE * tokens), _MOST_QUERIES))
    step = max(fitting // _FEWEST_QUERIES, 1) * _FEWEST_QUERIES
    for item in x:
        padded = F.pad(item, (0, 0, 0, padding)) if padding else item
        q, k, v = F.linear(padded, weight, bias).chunk(3, -1)
        for queries, out in zip(q[:tokens].split(step), item.split(step), strict=True):
            scores = torch.mm(queries, k.T, out_dtype=torch.float32)
            shares, totals = kernels.softmax(scores, tokens, channels**-0.5, x.dtype)
            del scores
            torch.div(torch.mm(shares, v, out_dtype=torch.float32), totals, out=out)
            del shares
    return x
