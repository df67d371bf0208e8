"""What each kernel computes, in plain PyTorch. Those on 8 bits and on GGUF have their own files."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_KEYS = 128  # of `attend`


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    *,
    silu: bool = False,
    channel_shift: Tensor | None = None,
    sample_shift: Tensor | None = None,
    moments: Tensor | None = None,
    out: Tensor | None = None,
    mirrored: bool = False,
) -> Tensor:
    """GroupNorm of `x + channel_shift + sample_shift`, then SiLU if asked for.

    The shifts are (channels,) and (samples, channels): a convolution's bias and a time embedding.
    `moments` are those of `x`, or of the whole image that `x` is a strip of. `out` is contiguous,
    and may be `x`. If `mirrored`, it is (samples, rows, columns, channels) with a border of one.
    """
    count, mean, spread = pooled(gather_moments(x) if moments is None else moments)[:, 0].unbind(1)
    shift = torch.zeros_like(mean)
    for given in (channel_shift, sample_shift):
        shift = shift if given is None else shift + given
    members = torch.stack([count, mean + shift, spread], 1).unflatten(2, (groups, -1))
    count, mean, spread = (
        pooled(members.movedim(3, 1)).repeat_interleave(x.shape[2] // groups, 3).unbind(2)
    )
    centred = _wide(x) - (mean - shift[:, None])
    result = torch.addcmul(bias, centred, weight * torch.rsqrt(spread / count + eps))
    result = F.silu(result, inplace=True) if silu else result
    return result.to(x.dtype) if out is None else _write(result, out, mirrored)


def gather_moments(x: Tensor) -> Tensor:
    """(samples, chunks, 3, channels): for each chunk of rows its count, its mean and its spread.

    The spread is the sum of squared distances from the mean. Here all rows are one chunk.
    """
    wide = _wide(x)
    mean = wide.mean(1, keepdim=True)
    spread = (wide - mean).square_().sum(1, keepdim=True)
    return torch.stack([torch.full_like(mean, x.shape[1]), mean, spread], 2)


def pooled(chunks: Tensor) -> Tensor:
    """The same moments, as one chunk."""
    counts, means, spreads = chunks.double().unbind(2)
    count = counts.sum(1, keepdim=True)
    mean = (counts * means).sum(1, keepdim=True) / count
    spread = (spreads + counts * (means - mean).square()).sum(1, keepdim=True)
    return torch.stack([count, mean, spread], 2).to(chunks.dtype)


def residual_add(x: Tensor, skip: Tensor, bias: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x + bias + skip`, rounded once. `out` is contiguous, and may be `x`."""
    total = _wide(x) + bias + skip
    return total.to(x.dtype) if out is None else out.copy_(total)


def add_with_moments(x: Tensor, skip: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """`residual_add`, and the moments of its result."""
    total = residual_add(x, skip, bias)
    return total, gather_moments(total)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    shift: Tensor,
    *,
    eps: float = 0.0,
    silu: bool = False,
    out: Tensor | None = None,
    mirrored: bool = False,
) -> Tensor:
    """`x + shift`, scaled to a mean square of 1 over its channels.

    `out` may have wider rows. `mirrored` is as for `group_norm`.
    """
    shifted = _wide(x) + shift
    squares = shifted.square().sum(-1, keepdim=True).clamp_(min=1e-24)
    result = shifted * torch.rsqrt(squares / x.shape[-1] + eps) * weight
    result = F.silu(result, inplace=True) if silu else result
    return result.to(x.dtype) if out is None else _write(result, out, mirrored)


def _write(result: Tensor, out: Tensor, mirrored: bool) -> Tensor:
    if mirrored:
        maps = result.view(out[:, 1:-1, 1:-1].shape).movedim(3, 1)
        result = F.pad(maps, (1, 1, 1, 1), "reflect").movedim(1, 3)
    return out.copy_(result.view(out.shape))


def softmax(scores: Tensor, keys: int, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Weights whose largest in each row is 1, and their sums. Columns past `keys` get 0.

    Divided by the sums, the weights of a large image would be too small for fp16.
    """
    used = scores[:, :keys]
    weights = torch.exp((used - used.amax(1, keepdim=True)) * scale).to(dtype)
    return F.pad(weights, (0, scores.shape[1] - keys)), weights.sum(1, True, dtype=scores.dtype)


def silu_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(F.silu(x), weight.to(x.dtype), bias.to(x.dtype))


def geglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A linear layer's first half, times the GELU of its second."""
    value, gate = F.linear(x, weight, bias).chunk(2, -1)
    return value * F.gelu(gate)


def rope(
    parts: Sequence[Tensor],
    weights: Sequence[Tensor],
    eps: float,
    matrices: Tensor,
    halves: bool = False,
) -> Tensor:
    """Joins parts of (samples, tokens, heads, channels), and rotates each pair of channels.

    `matrices` are (samples or 1, tokens or 1, heads or 1, pairs, 2, 2), and channels beyond their
    pairs stay as they are. With `weights`, each part first has an RMS norm, over a head or over all
    heads: as many channels as its weight has. A pair is two neighbours, or with `halves` one
    channel from each half of those that are rotated.
    """
    wide = [_wide(part) for part in parts]
    for index, weight in enumerate(weights):
        rows = wide[index].flatten(2).unflatten(2, (-1, len(weight)))
        wide[index] = F.rms_norm(rows, weight.shape, _wide(weight), eps).reshape(wide[index].shape)
    joined, rest = torch.cat(wide, 1).tensor_split([2 * matrices.shape[3]], 3)
    pairs = joined.unflatten(3, (2, -1)).mT if halves else joined.unflatten(3, (-1, 2))
    pairs = pairs[..., None, :]
    rotated = matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]
    whole = torch.cat([(rotated.mT if halves else rotated).flatten(3), rest], 3)
    return whole.to(parts[0].dtype).contiguous()


def rope_in_place(x: Tensor, *rest: Any) -> None:
    x.copy_(rope([x], *rest))


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attention on (samples, tokens, heads, channels)."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).contiguous()


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
