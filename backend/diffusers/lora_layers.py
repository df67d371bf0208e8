"""Reads one of PEFT's layers as a plain layer with another weight, if it is no more than that."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..base.errors import Unsupported
from ..base.override import Substitute, is_replaced
from ..base.packages import package_of
from ..base.watch import AttributeWatch, Watch
from ..model.classes import Classes
from ..ops.channels_last import is_pointwise
from ..torchutil import modules

OTHER_KIND = "it is not a plain LoRA"
_BASES = {"peft.tuners.lora.layer.Linear": nn.Linear, "peft.tuners.lora.layer.Conv2d": nn.Conv2d}
_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "groups")
#: All attributes that `read` looks at, in a layer or in any of its parts.
_SETTINGS = frozenset(
    {"scaling", "_active_adapter", "_disable_adapters", "merged_adapters", "lora_variant"}
    | {*_GEOMETRY, "padding_mode", "p"}
)


class Recipe(NamedTuple):
    """The weight is `base` plus, for each LoRA, its scale times its up times its down matrix."""

    base: Tensor
    ups: list[Tensor]
    downs: list[Tensor]
    scales: list[float]

    @property
    def tensors(self) -> list[Tensor]:
        return [self.base, *self.ups, *self.downs]

    def is_same(self, other: "Recipe") -> bool:
        same = list(map(id, self.tensors)) == list(map(id, other.tensors))
        return same and self.scales == other.scales

    def merged(self, out: Tensor) -> Tensor:
        wide = torch.promote_types(self.base.dtype, torch.float32)
        total = self.base.to(wide, memory_format=torch.contiguous_format, copy=True)
        for up, down, scale in zip(self.ups, self.downs, self.scales, strict=True):
            total.flatten(1).addmm_(up.flatten(1).to(wide), down.flatten(1).to(wide), alpha=scale)
        return out.copy_(total)


def is_adapter(module: nn.Module) -> bool:
    if "base_layer" not in modules.child_table(module):
        return False
    return any(package_of(kind.__module__) == "peft" for kind in type(module).__mro__)


def base_of(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, nn.Module) and is_adapter(layer) else layer


def read(layer: Any, scale: float, classes: Classes) -> Recipe:
    """With a call's `scale`. Raises `Unsupported` if the layer's forward does anything else."""
    base, kind = layer.base_layer, _BASES.get(f"{type(layer).__module__}.{type(layer).__name__}")
    for part in _parts(layer):
        _require_untouched(part, classes)
    _require(type(base) is kind and _has_plain_weights(base, base))
    if layer.disable_adapters and layer.merged:
        raise Unsupported("PEFT is about to take a fused LoRA out of its weight")
    recipe = Recipe(base.weight, [], [], [])
    in_use = () if layer.disable_adapters or layer.merged else layer.active_adapters
    for name in (name for name in in_use if name in layer.lora_A):
        down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
        idle = type(dropout) is nn.Dropout and not (dropout.training and dropout.p)
        _require((idle or type(dropout) is nn.Identity) and name not in layer.lora_variant)
        for factor in (down, up):
            _require(type(factor) is kind and _has_plain_weights(factor, base))
        _require(down.bias is None and up.bias is None)
        _require(kind is nn.Linear or _is_one_convolution(base, down, up))
        _require(not isinstance(layer.scaling[name], Tensor))  # no watch would see a write to it
        recipe.ups.append(up.weight)
        recipe.downs.append(down.weight)
        recipe.scales.append(layer.scaling[name] * scale)
    return recipe


def watch(layers: Sequence[nn.Module]) -> tuple[Watch, AttributeWatch]:
    """They notice when `read` would come to another result, but for classes and scales."""
    named, containers = {}, []
    for part in (part for layer in layers for part in _parts(layer)):
        own, kind = vars(part), cast(type, type(part))
        replaced = [n for n in own.keys() & _methods(kind) if not isinstance(own[n], Substitute)]
        settings = own.keys() & _SETTINGS
        named[part] = [*settings, *replaced, *(["training"] if "p" in own else [])]
        containers += modules.tables(part)
        containers += (own[n] for n in settings - {"scaling"} if isinstance(own[n], dict | list))
    return Watch(containers), AttributeWatch(named, lambda _: False)


def watch_scales(layers: Sequence[nn.Module]) -> Watch:
    return Watch(vars(layer).get("scaling", ()) for layer in layers)


def call_scaled(
    layer: Any, scale: float, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Stands in for `forward`. Diffusers would write the scale into the layer, for all threads."""
    likeness = copy.copy(layer)
    likeness.scaling = dict(layer.scaling)
    likeness.scale_layer(scale)
    return type(layer).forward(likeness, *args, **kwargs)


def _parts(layer: Any) -> list[nn.Module]:
    """The layer, and all that its forward calls."""
    holders = [getattr(layer, name, None) for name in ("lora_A", "lora_B", "lora_dropout")]
    inner = [part for holder in holders if holder is not None for part in holder.modules()]
    return [layer, layer.base_layer, *inner]


def _require(condition: bool) -> None:
    if not condition:
        raise Unsupported(OTHER_KIND)


def _require_untouched(part: nn.Module, classes: Classes) -> None:
    kind: type = type(part)
    if problem := classes.read(kind)[1]:
        raise Unsupported(problem)
    if modules.has_hooks(part) or modules.is_compiled(part):
        raise Unsupported(f"a {kind.__name__} in it has a hook, or was given to torch.compile")
    for name in vars(part).keys() & _methods(kind):
        if is_replaced(part, name):
            raise Unsupported(f"other code replaced {name} of a {kind.__name__} in it")


@functools.cache
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if inspect.isfunction(getattr(kind, name, None)))


def _has_plain_weights(layer: Any, base: Any) -> bool:
    weight = layer.weight
    if [name for name, _ in modules.weights(layer)] != ["bias", "weight"]:
        return False
    usual = type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1
    return usual and weight.device == base.weight.device


def _is_one_convolution(base: Any, down: Any, up: Any) -> bool:
    alike = all(getattr(down, name) == getattr(base, name) for name in _GEOMETRY)
    padded_alike = down.padding_mode == base.padding_mode or base.padding == (0, 0)
    return alike and padded_alike and base.groups == 1 and is_pointwise(up)
