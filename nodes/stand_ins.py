"""Forms of ComfyUI's attention and rotary embedding that trace for any size, and fuse."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.ldm.modules.attention as attention
import comfy.model_management
import torch
from torch import Tensor

from warmstart.fusion.operators import ROPE

OVERRIDE = "optimized_attention_override"
_CHOSEN = ("optimized_attention", "optimized_attention_masked")
# All compute the same function. Some pick their chunks from free memory, which no trace can keep.
_EXACT = ("pytorch", "basic", "sub_quad", "split", "xformers", "flash")


def is_attention_approximate() -> bool:
    """Then the user's choice of kernel is part of the picture, and has to stay."""
    return bool(comfy.model_management.sage_attention_enabled())


def unchanged(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return function(*args, **kwargs)


def exact_attention(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """An attention override that leads to torch's function, which the engine then takes over."""
    stock = function.__module__ == attention.__name__
    if stock and function.__name__.removeprefix("attention_") in _EXACT:
        function = attention.attention_pytorch
    return function(*args, **kwargs)


@contextmanager
def tracing() -> Iterator[None]:
    """Some families call attention without `transformer_options`, so no override reaches it."""
    chosen = attention.optimized_attention

    def overridden(*args: Any, **kwargs: Any) -> Any:
        if OVERRIDE not in (kwargs.get("transformer_options") or ()):
            kwargs["transformer_options"] = {OVERRIDE: exact_attention}
        return chosen(*args, **kwargs)

    _swap(chosen, overridden)
    try:
        yield
    finally:
        _swap(overridden, chosen)


def _swap(old: object, new: object) -> None:
    for module_name, module in sys.modules.copy().items():
        if module_name.startswith("comfy.ldm."):
            vars(module).update({name: new for name in _CHOSEN if vars(module).get(name) is old})


def decompositions() -> dict[Any, Callable[..., Any]]:
    kitchen = torch.ops.comfy_kitchen
    forms: dict[str, Callable[..., Any]] = {
        "apply_rope": _rotate_both, "apply_rope1": _rotate,
        "rms_rope": _norm_and_rotate_both, "rms_rope1": _rotate,
    }  # fmt: skip
    return {
        getattr(kitchen, name).default: form
        for name, form in forms.items()
        if hasattr(kitchen, name)
    }


def _rotate_both(q: Tensor, k: Tensor, matrices: Tensor) -> Any:
    return _pair(_rotate(q, matrices), _rotate(k, matrices))


def _norm_and_rotate_both(
    q: Tensor, k: Tensor, matrices: Tensor, q_norm: Tensor, k_norm: Any = None, eps: float = 1e-6
) -> Any:
    k_norm = q_norm if k_norm is None else k_norm
    return _pair(_rotate(q, matrices, q_norm, eps), _rotate(k, matrices, k_norm, eps))


def _pair(*rotated: Any) -> Any:
    return NotImplemented if any(x is NotImplemented for x in rotated) else rotated


def _rotate(x: Tensor, matrices: Tensor, norm: Tensor | None = None, eps: float = 1e-6) -> Any:
    """Multiplies each adjacent pair of channels by its 2x2 matrix, which all heads share."""
    if x.ndim != 4 or matrices.shape[3:] != (x.shape[3] // 2, 2, 2):
        return NotImplemented
    heads_first = matrices.shape[2] != 1
    if heads_first:
        x, matrices = x.transpose(1, 2), matrices.transpose(1, 2)
    sizes = zip(matrices.shape, (*x.shape[:2], 1), strict=False)
    if any(have not in (1, need) for have, need in sizes):
        return NotImplemented
    rotated = ROPE([x], [] if norm is None else [norm], eps, matrices.squeeze(2))
    return rotated.transpose(1, 2) if heads_first else rotated
