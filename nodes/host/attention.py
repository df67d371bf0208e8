"""Which of ComfyUI's attention functions a trace may replace, and which are part of the picture.

No override is installed for that, since one would outrank the attention that a model's file picks
for each block.
"""

import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import comfy.ldm.modules.attention as attention
import comfy.ops
from torch import Tensor, nn

from warmstart.base.swaps import Swap
from warmstart.ops import two_steps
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


def swaps() -> list[Swap]:
    """Exact attention leads to torch's function, which the engine then takes over."""
    found: list[Swap] = []
    if (torchs := getattr(attention, "attention_pytorch", None)) is not None:
        exact = {id(getattr(attention, f"attention_{name}", torchs)) for name in _EXACT}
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
