"""Reads the hooks with which diffusers casts, offloads and caches. They wrap a module's `forward`.

Those on a block or on the model run around our code. Those that only bring a layer its weights
are left out of a region, and `weights` does their work.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..base.override import Override, StandIn
from ..torchutil import modules

REGISTRY = "_diffusers_hook"
_CASTING = "diffusers.hooks.layerwise_casting.LayerwiseCastingHook"
_OFFLOADING = "diffusers.hooks.group_offloading.GroupOffloadingHook"
# These only serve the two above.
_HELPERS = (
    "diffusers.hooks.layerwise_casting.PeftInputAutocastDisableHook",
    "diffusers.hooks.group_offloading.LayerExecutionTrackerHook",
)
_LEARNER = "diffusers.hooks.group_offloading.LazyPrefetchGroupOffloadingHook"


def class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def links(module: nn.Module) -> list[Any]:
    """For each hook, from the innermost on, the object that holds what it calls next."""
    links: list[Any] = getattr(vars(module).get(REGISTRY), "_fn_refs", [])
    return links


def inner_forward(module: nn.Module) -> tuple[object, str] | None:
    """None without hooks, or if other code has replaced the `forward` inside them."""
    if not (chain := links(module)):
        return None
    name = "forward" if chain[0].original_forward is None else "original_forward"
    inner = getattr(chain[0], name)
    if isinstance(inner, Override | StandIn):
        is_own = inner.foreign is None or _is_own_forward(module, inner.foreign)
    else:
        is_own = _is_own_forward(module, inner)
    return (chain[0], name) if is_own else None


def only_bring_weights(module: nn.Module) -> bool:
    """Whether its `forward` is its own, but for hooks whose work a region's weights can do."""
    if inner_forward(module) is None or not _is_outermost(module):
        return False
    return all(
        class_name(hook) in _HELPERS or _offloads_layer(hook) or _casts_layer(hook, module)
        for hook in _hooks(module)
    )


def compute_dtype(layer: nn.Module) -> torch.dtype | None:
    """To which its weights are cast for each call, if they are."""
    return next((hook.compute_dtype for hook in _hooks(layer) if _casts_layer(hook, layer)), None)


def offloaded_source(layer: nn.Module, weight: Tensor) -> Tensor | None:
    """What a hook of this one layer would upload for the weight, if one would."""
    for hook in filter(_offloads_layer, _hooks(layer)):
        source: Tensor = hook.group.cpu_param_dict.get(weight, weight)
        return source
    return None


def moves_weights(layer: nn.Module) -> bool:
    return any(class_name(hook) in (_CASTING, _OFFLOADING) for hook in _hooks(layer))


def is_offloaded(model: nn.Module) -> bool:
    return any(class_name(hook) == _OFFLOADING for hook in _hooks(model))


def is_learning_order(model: nn.Module) -> bool:
    """Offloading with a stream notes in its first step which layers run, so all of them must."""
    return any(class_name(hook) == _LEARNER for hook in _hooks(model))


def _hooks(module: nn.Module) -> list[Any]:
    registry = vars(module).get(REGISTRY)
    return [] if registry is None else list(registry.hooks.values())


def _is_own_forward(module: nn.Module, function: Any) -> bool:
    return bool(function == type(module).forward.__get__(module))


def _is_outermost(module: nn.Module) -> bool:
    """Whether no other code has wrapped the hooks, or come between two of them."""
    wrapper: Any = vars(module).get("forward")
    while isinstance(wrapper, Override):
        wrapper = wrapper.__wrapped__
    for link in reversed(links(module)):
        cells = getattr(getattr(wrapper, "func", None), "__closure__", None) or ()
        if not any(cell.cell_contents is link for cell in cells):
            return False
        wrapper = link.original_forward or link.forward
    return True


def _casts_layer(hook: Any, layer: nn.Module) -> bool:
    if class_name(hook) != _CASTING or modules.child_table(layer):
        return False
    return all(w is None or type(w) in (Tensor, nn.Parameter) for _, w in modules.weights(layer))


def _offloads_layer(hook: Any) -> bool:
    """From RAM. What goes to a disk leaves no values behind."""
    if class_name(hook) != _OFFLOADING:
        return False
    return bool(hook.config.offload_type == "leaf_level" and not hook.config.offload_to_disk_path)
