"""Tells ComfyUI's kinds of layer apart: which can be traced, and which only it can run."""

from typing import Any

from torch import Tensor, nn

from warmstart.torchutil import modules

from .comfyui import gguf

CAST = ("weight", "bias")  # the parameters that a layer fetches through ComfyUI
# How many tokens each expert gets depends on their values, which no trace can follow.
_EXPERTS = (
    "comfy.ldm.hidream.model.MOEFeedForwardSwiGLU",
    "comfy.ldm.hunyuan3dv2_1.hunyuandit.MoEBlock",
)
_STOCK = ("disable_weight_init", "manual_cast")
_WITH_OWN_ARITHMETIC = ("MixedPrecisionOps.Linear", "fp8_ops.Linear")


def _is_stock(kind: Any) -> bool:
    return kind.__module__ == "comfy.ops" and kind.__qualname__.partition(".")[0] in _STOCK


def is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or (isinstance(module, nn.Linear) and _is_stock(type(module)))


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


def plain_class(kind: type[nn.Module]) -> type[nn.Module]:
    """An fp8 checkpoint's layers differ from the usual ones by a flag that twins set anyway."""
    if _is_stock(kind) and _is_stock(kind.__base__):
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


def unsupported(module: nn.Module) -> str | None:
    if not is_comfy_op(module) or is_packed(module):
        return None
    kind = type(module)
    # ComfyUI-GGUF's norms and convolutions are the stock ones, unless their weights are packed.
    from_pack = gguf.is_layer(module) and not _is_linear(module)
    stock = _is_stock(kind) or kind.__module__.startswith("comfy.ldm.") or from_pack
    if stock and _has_plain_weights(module):
        return None
    return f"quantised and custom layers are not compiled ({kind.__qualname__.split('>.')[-1]})"


def is_opaque(module: nn.Module) -> bool:
    """Another pack's linear layer keeps its own arithmetic, and so does a patched quantised one."""
    routes = f"{type(module).__module__}.{type(module).__name__}" in _EXPERTS
    if is_packed(module):
        forward = vars(module).get("forward")
        return modules.has_hooks(module) or forward not in (
            None,
            type(module).forward.__get__(module),
        )
    return routes or (_is_linear(module) and unsupported(module) is not None)


def _is_linear(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear" and type(vars(module).get("out_features")) is int
