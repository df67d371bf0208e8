"""Calls torch's attention kernels by name, with the inputs that its own function would give them.

That function can only be steered by flags, which all threads share.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

_ALIGNMENT = 8  # elements; of flash attention's heads, and of the efficient kernel's masks
_HIDDEN_FROM_CUDNN = -65504.0 if torch.__version__ < "2.12" else -math.inf  # as in torch


def _flash(
    q: Tensor, k: Tensor, v: Tensor, mask: None, causal: bool, scale: float | None
) -> Tensor:
    width = q.shape[3]
    scale = 1 / math.sqrt(width) if scale is None else scale
    if padding := -width % _ALIGNMENT:
        q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
    result = torch._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[0]
    return result[..., :width] if padding else result


def _cudnn(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    bias = None if mask is None else _additive(mask, q.dtype, _HIDDEN_FROM_CUDNN)
    kernel = torch._scaled_dot_product_cudnn_attention
    return kernel(q, k, v, bias, False, 0.0, causal, scale=scale)[0]


def _efficient(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    if mask is not None:
        mask, keys = _additive(mask, q.dtype), mask.shape[-1]
        *outer, innermost = mask.stride()
        if innermost != 1 or any(stride % _ALIGNMENT for stride in outer):
            mask = F.pad(mask, (0, _ALIGNMENT - keys % _ALIGNMENT))[..., :keys]
        mask = mask.expand(*q.shape[:3], k.shape[2])
    kernel = torch._scaled_dot_product_efficient_attention
    return kernel(q, k, v, mask, False, 0.0, causal, scale=scale)[0]


def _additive(mask: Tensor, dtype: torch.dtype, hidden: float = -math.inf) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(hidden, dtype=dtype, device=mask.device))


#: For each kernel, whether it takes some inputs, and its call.
_KERNELS: dict[str, tuple[Callable[[cuda.SDPAParams], bool], Callable[..., Tensor]]] = {
    "flash": (cuda.can_use_flash_attention, _flash),
    "cudnn": (cuda.can_use_cudnn_attention, _cudnn),
    "efficient": (cuda.can_use_efficient_attention, _efficient),
}


def by_default(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    """By the kernel that torch picks."""
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )


def attend(
    names: Sequence[str],
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None,
) -> Tensor:  # fmt: skip
    """By the first of the named kernels that takes these inputs, or else by plain products."""
    return first_that_takes(names, q, k, v, mask, causal)(q, k, v, mask, causal, scale)


def first_that_takes(
    names: Sequence[str], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool
) -> Callable[..., Tensor]:
    """The function that `attend` calls. It goes by types, sizes and strides alone."""
    masks = (None, torch.bool, torch.float32, q.dtype)
    valid = q.dtype == k.dtype == v.dtype and getattr(mask, "dtype", None) in masks
    if not (valid and q.numel() and k.numel() and v.numel()):  # torch answers without a kernel
        return by_default
    grouped = q.shape[1] != k.shape[1]
    inputs = cuda.SDPAParams(q, k, v, mask, 0.0, causal, grouped)
    kernels = (run for takes, run in map(_KERNELS.__getitem__, names) if takes(inputs))
    return next(kernels, partial(_with_repeated_heads, names) if grouped else _products)


def _with_repeated_heads(
    names: Sequence[str], q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> Tensor:
    """The efficient kernel, which is all that an older card has, takes no groups of heads."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return attend(names, q, k, v, *rest)


def _products(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    bias = None if mask is None else _additive(mask, q.dtype)
    return torch._scaled_dot_product_attention_math(q, k, v, bias, 0.0, causal, scale=scale)[0]
