"""Tells ComfyUI's kinds of layer apart: which can be traced, and which only it can run."""

import importlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from warmstart.host.layers import Layers

from ..comfyui import compat
from . import gguf

CAST = ("weight", "bias")  # the parameters that a layer fetches through ComfyUI
# How many tokens each expert gets depends on their values, which no trace can follow.
_EXPERTS = (
    "comfy.ldm.hidream.model.MOEFeedForwardSwiGLU",
    "comfy.ldm.hunyuan3dv2_1.hunyuandit.MoEBlock",
)
#: All compute the same function. Some pick their chunks from free memory, which no trace can keep.
EXACT_ATTENTION = ("basic", "sub_quad", "split", "xformers", "flash")
_STOCK = ("disable_weight_init", "manual_cast")
_WITH_OWN_ARITHMETIC = ("MixedPrecisionOps.Linear", "fp8_ops.Linear")


class ComfyLayers(Layers):
    def is_bookkeeping(self, attribute: str) -> bool:
        return compat.is_bookkeeping(attribute)

    def weight_attributes(self, module: nn.Module) -> Sequence[str]:
        # Each load makes these lists anew, so they also show that a load happened.
        lists = "weight_function", "bias_function"
        if is_packed(module):
            return *lists, "comfy_force_cast_weights"
        return lists if is_comfy_op(module) else ()

    def twin_class(self, module: nn.Module) -> type[nn.Module]:
        """An fp8 checkpoint's layers differ from the usual ones by a flag that twins set anyway."""
        kind = type(module)
        if _is_stock(kind) and _is_stock(kind.__base__):
            own = {name for name in vars(kind) if not name.startswith("__")}
            if own == {"comfy_cast_weights"}:
                return kind.__bases__[0]
        return kind

    def twin_attributes(self, module: nn.Module) -> dict[str, object]:
        # The casting path suits any weight, so one trace serves every way of loading a model.
        return {"comfy_cast_weights": True} if is_comfy_op(module) else {}

    def traced_attribute(self, value: object) -> object:
        """AnimateDiff's layers hold their attention function, which no swap of a global reaches."""
        names = vars(importlib.import_module("comfy.ldm.modules.attention"))
        is_exact = any(names.get(f"attention_{name}") is value for name in EXACT_ATTENTION)
        return names.get("attention_pytorch", value) if is_exact else value

    def unsupported(self, module: nn.Module) -> str | None:
        if not is_comfy_op(module) or is_packed(module):
            return None
        kind = type(module)
        # ComfyUI-GGUF's norms and convolutions are the stock ones, unless their weights are packed.
        from_pack = gguf.is_layer(module) and not _is_linear(module)
        stock = _is_stock(kind) or kind.__module__.startswith("comfy.ldm.") or from_pack
        if stock and all(_is_plain(getattr(module, name, None)) for name in CAST):
            return None
        return f"quantised and custom layers are not compiled ({kind.__qualname__.split('>.')[-1]})"

    def is_opaque(self, module: nn.Module) -> bool:
        """Another pack's linear layer keeps its own arithmetic."""
        kind = type(module)
        is_expert_router = f"{kind.__module__}.{kind.__name__}" in _EXPERTS
        return is_expert_router or (_is_linear(module) and self.unsupported(module) is not None)

    def is_packed(self, module: nn.Module) -> bool:
        return is_packed(module)

    def is_plain_linear(self, module: nn.Module) -> bool:
        kind = type(module)
        return kind is nn.Linear or (issubclass(kind, nn.Linear) and _is_stock(kind))

    def stand_in_attributes(self) -> dict[str, object]:
        # With this flag `linear_input_act` calls the layer, and does not fetch its weight itself.
        return {"_full_precision_mm": True}


def is_packed(module: Any) -> bool:
    """A linear layer of ComfyUI's or of ComfyUI-GGUF's whose weight may be quantised."""
    kind = type(module)
    if not _is_linear(module) or getattr(module, "weight", None) is None:
        return False
    if kind.__module__ == "comfy.ops":
        return kind.__qualname__.endswith(_WITH_OWN_ARITHMETIC)
    return kind.__qualname__ == "GGMLOps.Linear" and not gguf.is_packed(module.bias)


def is_comfy_op(module: nn.Module) -> bool:
    return hasattr(type(module), "comfy_cast_weights")


def _is_stock(kind: Any) -> bool:
    return kind.__module__ == "comfy.ops" and kind.__qualname__.partition(".")[0] in _STOCK


def _is_plain(tensor: Any) -> bool:
    if type(tensor).__name__ == "GGMLTensor":  # ComfyUI-GGUF wraps those that it does not pack, too
        return tensor.is_floating_point() and not getattr(tensor, "patches", None)
    return tensor is None or type(tensor) in (nn.Parameter, Tensor)


def _is_linear(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear" and type(vars(module).get("out_features")) is int
