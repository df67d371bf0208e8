"""Which of ComfyUI's attention functions a trace may replace, and which are part of the picture.

No override is installed for that, since one would outrank the attention that a model's file picks
for each block. Only Approximate Model installs one.
"""

import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import comfy.ldm.modules.attention as attention
import comfy.ops
import torch
from torch import Tensor, nn

from warmstart.base.swaps import Swap
from warmstart.ops import two_steps
from warmstart.ops.attention import as_chosen_if_room
from warmstart.ops.attention_backends import Attention
from warmstart.torchutil.values import cell_value

from ..comfyui import compat

OVERRIDE = "optimized_attention_override"
# All compute the same function. Some pick their chunks from free memory, which no trace can keep.
_EXACT = ("basic", "sub_quad", "split", "xformers", "flash")
_TRACEABLE = ("attention_pytorch", "attention_comfy_kitchen_int8")  # each ends in an operator
_KITCHEN = "comfy_kitchen"


def is_approximate() -> bool:
    """Whether ComfyUI was started with a kernel that changes the picture, and is no operator."""
    return "sage" in getattr(getattr(attention, "optimized_attention", None), "__name__", "")


def is_chosen_by_file(block: nn.Module) -> bool:
    return any(callable(vars(module).get("function")) for module in block.modules())


def stock_choice(override: object) -> str | None:
    """The traceable function of ComfyUI's that an override of its own making leads to, if any."""
    if getattr(override, "__module__", None) != "comfy.model_patcher":
        return None
    inside = [cell_value(cell) for cell in getattr(override, "__closure__", None) or ()]
    return next((name for name in _TRACEABLE if inside == [getattr(attention, name, 0)]), None)


def unchanged(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return function(*args, **kwargs)


class Approximating:
    """The override that offers each call to the attention that the user has chosen."""

    def __init__(self, previous: Callable[..., Tensor] | None) -> None:
        self._previous = previous
        usual = attention.optimized_attention
        is_exact = usual is attention.attention_pytorch or id(usual) in _exact_ones()
        #: Compiled code does the same without it, since its operator makes that offer too.
        self.is_implied = previous is None and is_exact

    def __call__(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        previous = self._previous or unchanged
        if getattr(previous, "__module__", None) == "comfy.model_patcher":  # only picks a kernel
            return _offered(partial(previous, function), *args, **kwargs)
        return previous(wraps(function)(partial(_offered, function)), *args, **kwargs)


def _offered(otherwise: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    # Under TorchCompileModel it stays dense, since Dynamo cannot follow the choice.
    result = None if torch.compiler.is_compiling() else _as_chosen(*args, **kwargs)
    return otherwise(*args, **kwargs) if result is None else result


def _as_chosen(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None,
    attn_precision: object = None, skip_reshape: bool = False, skip_output_reshape: bool = False,
    **rest: Any,
) -> Tensor | None:  # fmt: skip
    if not q.ndim == k.ndim == v.ndim == 3 + bool(skip_reshape):
        return None
    if not skip_reshape:
        width = q.shape[2] // heads
        if k.shape[2] % width or v.shape[2] % width:
            return None
        q, k, v = (x.unflatten(2, (-1, width)).transpose(1, 2) for x in (q, k, v))
    result = as_chosen_if_room(Attention(q, k, v, mask, scale=rest.get("scale")))
    return result if result is None or skip_output_reshape else result.transpose(1, 2).flatten(2)


def for_compiled_code(options: dict[str, Any]) -> dict[str, Any]:
    """Without an override that it has no need to call."""
    if not (isinstance(ours := options.get(OVERRIDE), Approximating) and ours.is_implied):
        return options
    return {name: value for name, value in options.items() if name != OVERRIDE}


def _exact_ones() -> set[int]:
    return {
        id(found) for name in _EXACT if (found := getattr(attention, f"attention_{name}", None))
    }


def swaps() -> list[Swap]:
    """Exact attention leads to torch's function, which the engine then takes over."""
    found: list[Swap] = []
    if (torchs := getattr(attention, "attention_pytorch", None)) is not None:
        exact = _exact_ones()
        found += [
            (vars(module), name, torchs)
            for module_name, module in sys.modules.copy().items()
            if module_name.startswith("comfy.ldm.")
            for name, value in vars(module).copy().items()
            if id(value) in exact and value is not torchs
        ]
    found += compat.attention_for_any_size()
    found.append((vars(comfy.ops), "sdpa_kernel", _any_kernel))
    if _KITCHEN in sys.modules:
        kitchen = vars(sys.modules[_KITCHEN])
        found.append((kitchen, "prequantize_int8_attention", _quantise_first))
        found.append((kitchen, "int8_attention_from_prequantized", _attend_later))
    return found


def _any_kernel(*_: object, **__: object) -> nullcontext[None]:
    """A trace runs no kernel, so it need not set the flags that pick one for all threads."""
    return nullcontext()


def _quantise_first(q: Tensor, k: Tensor, v: Tensor, **settings: Any) -> Any:
    """A `container_function` frees its inputs between these two steps. So does compiled code."""
    if any(isinstance(value, Tensor) for value in settings.values()):  # a mask
        return None, sys.modules[_KITCHEN].int8_attention(q, k, v, **settings)
    name = f"{_KITCHEN}:prequantize_int8_attention"
    return two_steps.BEGIN(name, [q, k, v], json.dumps(settings)), q.shape


def _attend_later(first: Any) -> Any:
    ticket, rest = first
    name = f"{_KITCHEN}:int8_attention_from_prequantized"
    return rest if ticket is None else two_steps.FINISH(name, ticket, rest)
