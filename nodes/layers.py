"""Tells ComfyUI's kinds of layer apart: which can be traced, and which only it can run."""

from typing import Any

import comfy.ops
from torch import Tensor, nn

BOOKKEEPING = frozenset(
    {"_v", "_v_signature", "_v_weight", "_v_bias", "_prefetch", "_pins", "_pin_state", "seed_key"}
    | {"weight_function", "bias_function", "weight_lowvram_function", "bias_lowvram_function"}
    | {"comfy_cast_weights", "prev_comfy_cast_weights", "comfy_force_cast_weights"}
    | {"comfy_patched_weights", "comfy_need_lazy_init_bias"}
    # A patcher keeps these on its outermost module, which for a ControlNet is the one we run.
    | {"dynamic_vbars", "dynamic_pins", "dynamic_patchers", "current_weight_patches_uuid"}
    | {"model_loaded_weight_memory", "model_offload_buffer_memory", "model_lowvram"}
    | {"lowvram_patch_counter"}
)
CAST = ("weight", "bias")  # the parameters that a layer fetches through ComfyUI
# How many tokens each expert gets depends on their values, which no trace can follow.
_EXPERTS = (
    "comfy.ldm.hidream.model.MOEFeedForwardSwiGLU",
    "comfy.ldm.hunyuan3dv2_1.hunyuandit.MoEBlock",
)
_STOCK_OPS = frozenset(
    op
    for family in (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
    for op in vars(family).values()
    if isinstance(op, type)
)


def is_comfy_op(module: nn.Module) -> bool:
    return hasattr(type(module), "comfy_cast_weights")


def plain_class(kind: type[nn.Module]) -> type[nn.Module]:
    """An fp8 checkpoint's layers differ from the usual ones by a flag that twins set anyway."""
    if kind in _STOCK_OPS and kind.__base__ in _STOCK_OPS:
        own = {name for name in vars(kind) if not name.startswith("__")}
        if own == {"comfy_cast_weights"}:
            return kind.__bases__[0]
    return kind


def _has_plain_weights(op: Any) -> bool:
    return all(
        tensor is None or _is_plain(tensor) for tensor in (getattr(op, n, None) for n in CAST)
    )


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor).__name__ == "GGMLTensor":  # ComfyUI-GGUF wraps those that it does not pack, too
        return tensor.is_floating_point() and not getattr(tensor, "patches", None)
    return type(tensor) in (nn.Parameter, Tensor)


def unwrapped(tensor: Any) -> Any:
    return tensor.as_subclass(Tensor) if type(tensor).__name__ == "GGMLTensor" else tensor


def unsupported(module: nn.Module) -> str | None:
    if not is_comfy_op(module):
        return None
    kind = type(module)
    # ComfyUI-GGUF's norms and convolutions are the stock ones, unless their weights are packed.
    gguf = any(base.__name__ == "GGMLLayer" for base in kind.__mro__) and not _is_linear(module)
    stock = kind in _STOCK_OPS or kind.__module__.startswith("comfy.ldm.") or gguf
    if stock and _has_plain_weights(module):
        return None
    return f"quantised and custom layers are not compiled ({kind.__qualname__.split('>.')[-1]})"


def is_opaque(module: nn.Module) -> bool:
    """A quantised linear layer keeps its own arithmetic, LoRAs and streaming, in every format."""
    routes = f"{type(module).__module__}.{type(module).__name__}" in _EXPERTS
    return routes or (_is_linear(module) and unsupported(module) is not None)


def _is_linear(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear" and type(vars(module).get("out_features")) is int
