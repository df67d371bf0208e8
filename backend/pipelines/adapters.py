"""Shows the engine a model without PEFT's layers: for each step, plain ones take their places.

Those have the LoRAs merged in, so a LoRA compiles nothing and costs nothing a step. The model's own
weights are never written to. Any adapter that cannot be merged leaves its blocks uncompiled.
"""

import functools
import inspect
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import memory
from ..compiler import modules
from ..host import Host
from ..values import package_of

_LORA_LAYERS = "peft.tuners.lora.layer"


class _Place(NamedTuple):
    table: dict[str, Any]  # of the parent, which may be the model and so must not be referred to
    name: str
    wrapper: Any


def without_scale(model: nn.Module, kwargs: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """The factor that this call puts on all LoRAs, and its arguments without that."""
    name = _scale_argument(type(model).forward)
    if name not in kwargs or not isinstance(kwargs[name], dict):
        return 1.0, kwargs
    rest = dict(kwargs[name])
    return rest.pop("scale", 1.0), {**kwargs, name: rest or None}


@functools.cache
def _scale_argument(forward: Any) -> Any:
    """Diffusers' decorator `apply_lora_scale` knows its name."""
    return inspect.getclosurevars(forward).nonlocals.get("kwargs_name")


class MergedAdapters:
    def __init__(self) -> None:
        self._places: list[_Place] = []
        self._names: list[str] = []  # of the adapters that those were found for
        self._plain: dict[Any, nn.Module] = {}  # by wrapper
        self._state: object = None
        self._serial = 0

    @property
    def bytes(self) -> int:
        pairs = self._plain.items()
        return sum(_weight(plain).nbytes for w, plain in pairs if plain is not w.base_layer)

    def release(self) -> None:
        self._plain, self._state = {}, None

    def sources(self, model: nn.Module) -> list[Tensor]:
        """Finds the adapters that a run begins with. Returns the weights that merging reads."""
        self._names, self._places = _adapter_names(model), []
        for parent in model.modules() if self._names else ():
            table = modules.child_table(parent)
            self._places += [
                _Place(table, name, child)
                for name, child in table.items()
                if package_of(type(child).__module__) == "peft" and hasattr(child, "base_layer")
            ]
        # All are merged or none, since a call's scale must reach each of them once.
        if any(type(place.wrapper).__module__ != _LORA_LAYERS for place in self._places):
            self._places = []
        return [weight for place in self._places for weight in place.wrapper.parameters()]

    @contextmanager
    def merged(
        self, model: nn.Module, scale: float, stamp: object, host: Host
    ) -> Iterator[tuple[bool, int]]:
        """Yields whether no adapter is left, and a number that changes with the weights."""
        places = [place for place in self._places if place.table.get(place.name) is place.wrapper]
        if _adapter_names(model) != self._names:  # one was loaded in the middle of the run
            places = []
        state = (scale, stamp, [_state(place.wrapper) for place in places])
        if state != self._state and not torch.is_grad_enabled():
            self._serial += 1
            self._state, wrappers = None, [place.wrapper for place in places]
            self._plain = self._merge(wrappers, scale, host)
            self._state = state
        usable = bool(self._plain) and state == self._state and not torch.is_grad_enabled()
        try:
            for table, name, wrapper in places if usable else ():
                table[name] = self._plain[wrapper]
            yield usable or not _adapter_names(model), self._serial
        finally:
            for table, name, wrapper in places if usable else ():
                table[name] = wrapper

    def _merge(self, wrappers: list[Any], scale: float, host: Host) -> dict[Any, nn.Module]:
        """All of them, or none. Buffers are used again, so that CUDA graphs stay valid."""
        earlier, self._plain = self._plain, {}
        if not all(_can_merge(wrapper, host.device) for wrapper in wrappers):
            return {}
        buffers = {
            w: _weight(p) for w, p in earlier.items() if w in wrappers and p is not w.base_layer
        }
        del earlier
        needed = [wrapper for wrapper in wrappers if _active(wrapper)]
        missing = sum(w.base_layer.weight.nbytes for w in needed if w not in buffers)
        if missing and not memory.find_room(host, missing):
            return {}
        plain = {wrapper: wrapper.base_layer for wrapper in wrappers}
        for wrapper in needed:
            base = wrapper.base_layer
            total = base.weight.to(torch.promote_types(base.weight.dtype, torch.float32), copy=True)
            for name in _active(wrapper):
                total.add_(wrapper.get_delta_weight(name), alpha=scale)
            with torch.inference_mode(False):  # the next run may be outside inference mode
                weight = buffers[wrapper] if wrapper in buffers else torch.empty_like(base.weight)
            weights = {"weight": weight.copy_(total), "bias": base.bias}
            plain[wrapper] = modules.assemble(
                type(base), dict(modules.attributes(base)), weights, {}
            )
        return plain


def _adapter_names(model: nn.Module) -> list[str]:
    return list(getattr(model, "peft_config", ()))


def _weight(layer: Any) -> Tensor:
    weight: Tensor = layer.weight
    return weight


def _active(wrapper: Any) -> list[str]:
    """The adapters that are not in the base layer's weight already."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.scaling]


def _state(wrapper: Any) -> Hashable:
    base = wrapper.base_layer
    scales = tuple((name, wrapper.scaling[name]) for name in _active(wrapper))
    flags = wrapper.disable_adapters, wrapper.merged, modules.has_hooks(wrapper)
    return wrapper, scales, flags, modules.has_hooks(base), vars(base).get("padding_mode")


def _can_merge(wrapper: Any, device: torch.device) -> bool:
    base = wrapper.base_layer
    if type(base) not in (nn.Linear, nn.Conv2d) or type(base.weight) is not nn.Parameter:
        return False
    if base.weight.dtype.itemsize < 2 or (wrapper.disable_adapters and wrapper.merged):
        return False  # the second makes PEFT change the weight in its next call
    for name in _active(wrapper):
        dropout = wrapper.lora_dropout[name]
        random = dropout.training and getattr(dropout, "p", 0)
        if name in wrapper.lora_variant or wrapper.lora_bias[name] or random:
            return False
    hooked = any(modules.has_hooks(m) or "forward" in vars(m) for m in wrapper.modules())
    return not hooked and all(weight.device == device for weight in wrapper.parameters())
