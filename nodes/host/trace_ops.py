"""Forms of ComfyUI's and comfy-kitchen's functions that trace for any size, and fuse."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warmstart.base.swaps import swapped
from warmstart.compiler.passes.marks import RMS_NORM
from warmstart.compiler.size_guards import meaning
from warmstart.ops.fused import ROPE

from . import attention

_HEAD_SIZES = (64, 128, 256)  # of comfy-kitchen's int8 attention


def tracing() -> AbstractContextManager[None]:
    swaps = attention.swaps()
    if kitchen := sys.modules.get("comfy_kitchen"):
        swaps.append((vars(kitchen), "fp16_linear", _fp16_linear))
    return swapped(swaps)


def _fp16_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: Any = None,
) -> Tensor:
    """ComfyUI uses it only under `--fast`, where torch's own product accumulates in fp16 too."""
    result = F.linear(x, weight, bias)
    return result if residual is None else residual + result * residual_scale


def decompositions() -> dict[Any, Callable[..., Any]]:
    kitchen = torch.ops.comfy_kitchen
    forms: dict[str, Callable[..., Any]] = {
        "adaln": _adaln, "rms_adaln": _rms_adaln,
        "int8_attention": partial(_with_whole_heads, "int8_attention"),
        "int8_attention_masked": partial(_with_whole_heads, "int8_attention_masked"),
    }  # fmt: skip
    for suffix, halves in (("", False), ("_split_half", True)):
        rotations: dict[str, Callable[..., Any]] = {
            f"apply_rope{suffix}": _rotate_both, f"rms_rope{suffix}": _norm_and_rotate_both,
            f"apply_rope{suffix}1": _rotate, f"rms_rope{suffix}1": _rotate,
        }  # fmt: skip
        for name, rotation in rotations.items():
            forms[name] = partial(rotation, halves)
            forms[f"{name}_"] = partial(_in_place, forms[name])
    return {
        getattr(kitchen, name).default: form
        for name, form in forms.items()
        if hasattr(kitchen, name)
    }


def _adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return (F.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift).to(x.dtype)


def _rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Any:
    return (RMS_NORM(x, x.new_ones(x.shape[-1]), eps) * (1 + scale) + shift).to(x.dtype)


def _with_whole_heads(name: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """The operator pads other head sizes too, but then returns strides that it does not state."""
    size, (*mask, scale) = q.shape[-1], rest
    if size in _HEAD_SIZES or size > _HEAD_SIZES[-1]:
        return NotImplemented
    padding = next(whole for whole in _HEAD_SIZES if whole > size) - size
    padded = (F.pad(x, (0, padding)) for x in (q, k, v))
    operator = getattr(torch.ops.comfy_kitchen, name)
    return operator(*padded, *mask, size**-0.5 if scale is None else scale)[..., :size]


def _in_place(form: Callable[..., Any], *arguments: Any) -> Any:
    """Its results replace its first arguments. A pass removes the copy if nobody can tell."""
    if (results := form(*arguments)) is NotImplemented:
        return results
    rotated = [results] if isinstance(results, Tensor) else results
    for x, result in zip(arguments, rotated, strict=False):
        x.copy_(result)
    return None


def _rotate_both(halves: bool, q: Tensor, k: Tensor, matrices: Tensor) -> Any:
    return _pair(_rotate(halves, q, matrices), _rotate(halves, k, matrices))


def _norm_and_rotate_both(
    halves: bool,
    q: Tensor,
    k: Tensor,
    matrices: Tensor,
    q_norm: Tensor,
    k_norm: Any = None,
    eps: float = 1e-6,
    rotated_channels: int = 0,
) -> Any:
    if (rotated_channels or q.shape[-1]) != 2 * matrices.shape[-3]:
        return NotImplemented
    norms = q_norm, q_norm if k_norm is None else k_norm
    return _pair(
        *(_rotate(halves, x, matrices, n, eps) for x, n in zip((q, k), norms, strict=True))
    )


def _pair(*rotated: Any) -> Any:
    return NotImplemented if any(x is NotImplemented for x in rotated) else rotated


def _rotate(
    halves: bool, x: Tensor, matrices: Tensor, norm: Tensor | None = None, eps: float = 1e-6
) -> Any:
    """Multiplies each pair of channels by its 2x2 matrix."""
    if x.ndim != 4 or matrices.ndim != 6 or matrices.shape[4:] != (2, 2):
        return NotImplemented
    heads_first = matrices.shape[1] == 1 and matrices.shape[2] != 1
    if heads_first:
        x, matrices = x.transpose(1, 2), matrices.transpose(1, 2)
    if any(have not in (1, need) for have, need in zip(matrices.shape, x.shape[:3], strict=False)):
        return NotImplemented
    # The kernel has a form for each count of heads and of pairs, so `int` fixes the latter.
    if not isinstance(meaning(x.shape[2]), int) or 2 * int(matrices.shape[3]) > x.shape[3]:
        return NotImplemented
    rotated = ROPE([x], [] if norm is None else [norm], eps, matrices, halves)
    return rotated.transpose(1, 2) if heads_first else rotated
