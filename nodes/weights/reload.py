"""Spares a job the work of loading a model again, when at most its LoRAs have changed.

Under dynamic VRAM, ComfyUI visits every layer before each sampler run, which takes as long as
seven of our SDXL steps. After any change of LoRA it also uploads every weight again.

A LoRA that changes small weights, such as norms, still needs that visit. If a new ComfyUI's load
does more than `_load_lightly`, the message names the first thing that is missing there.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.lora
import comfy.model_patcher
import torch
from comfy.patcher_extension import CallbacksMP
from torch import nn

from warmstart.base.options import Options
from warmstart.base.override import Override
from warmstart.runtime.plan import Plan
from warmstart.torchutil import modules
from warmstart.torchutil.writes import TensorWatch

from ..comfyui.compat import Capability, capabilities
from . import formats, gguf
from .casts import bytes_in_ram
from .layers import CAST
from .load_effects import SIGNATURE, require_same_effects

_ATTRIBUTE = "warmstart_last_load"

Patches = dict[str, list[tuple[Any, ...]]]


class _SmallWeights:
    """Those without a slot. ComfyUI makes them anew in each load, which undoes any write."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        found = (w for m in layers if not hasattr(m, "_v") for _, w in modules.weights(m))
        held = (weight for weight in found if weight is not None and not weight.is_meta)
        self._tensors = [part for weight in held for part in formats.parts_of(weight)]
        self._watch = TensorWatch(writes=self._tensors, moves=self._tensors)
        self._loaded = bytes_in_ram(self._tensors)

    def changed(self) -> bool:
        if not self._watch.changed():
            return False
        now = bytes_in_ram(self._tensors)  # a kernel that only reads them can set the watch off
        if not all(map(torch.equal, self._loaded, now)):
            return True
        self._watch = TensorWatch(writes=self._tensors, moves=self._tensors)
        return False


@dataclass
class LastLoad:
    """How a model was left."""

    uuid: object
    patches: Patches
    objects: dict[str, object]
    wrapped: bool  # some weights pass through functions on each call
    layers: dict[str, nn.Module]
    small: _SmallWeights
    #: A load by another clone, an unload and a changed layer all show in it.
    plan: Plan | None = None

    def holds(self, model: Any) -> bool:
        loaded = self.uuid == model.current_weight_patches_uuid and model.model_loaded_weight_memory
        if not loaded or self.plan is None:
            return False
        return not (self.plan.changed() or self.small.changed())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model has never been loaded


class LastLoads:
    """Each is kept on the `BaseModel` that all clones share, so that it cannot keep that alive."""

    def __init__(self) -> None:
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def get(self, model: nn.Module) -> LastLoad | None:
        return vars(model).get(_ATTRIBUTE)

    def take(self, model: nn.Module) -> LastLoad | None:
        return vars(model).pop(_ATTRIBUTE, None)

    def keep(self, model: nn.Module, load: LastLoad) -> None:
        self._models.add(model)
        vars(model)[_ATTRIBUTE] = load

    def clear(self) -> None:
        for model in list(self._models):
            self.take(model)


class Loading:
    """Stands in for one patcher's `load`, for one sampler run."""

    def __init__(
        self,
        patcher: Any,
        loads: LastLoads,
        options: Options,
        refill: Callable[[dict[str, nn.Module]], None],
    ) -> None:
        """`refill` may fill the slots of layers, given by name, whose patches have changed."""
        self._patcher, self._loads, self._options, self._refill = patcher, loads, options, refill
        own = getattr(patcher.load, "__module__", None) == "comfy.model_patcher"
        self._applies = own and patcher.is_dynamic()

    @property
    def last(self) -> LastLoad | None:
        return self._loads.get(self._patcher.model)

    def active(self) -> AbstractContextManager[None]:
        if self._applies:
            return Override(self._patcher, "load", self._load)
        if self._options.uses("switch"):
            return gguf.staying_in_vram(self._patcher)
        return nullcontext()

    def _load(self, load: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        patcher, model = self._patcher, self._patcher.model
        last = self._loads.take(model)
        if args != (patcher.load_device,) or kwargs.keys() != {"dirty"}:
            return load(*args, **kwargs)
        dirty = kwargs["dirty"]  # the patches are not those of the last load
        switching = self._options.uses("switch") and capabilities.is_on(Capability.SWITCHING)
        if last is None or not last.holds(model) or (dirty and not switching):
            last = None
        changed = _changed_keys(last.patches if last else {}, patcher.patches)
        if dirty and not changed:  # a node may have written to its patches' tensors
            changed = list(patcher.patches)

        can_skip = False
        if last is not None and self._options.uses("reuse"):
            question = partial(self._can_skip, last, changed)
            can_skip = capabilities.attempt(Capability.SKIPPING, question, False)
        if last is not None and can_skip:
            layers, plan = last.layers, last.plan
        else:
            layers, plan = {path: m for path, m in model.named_modules() if path}, None
        stale = _empty_slots(layers, changed) if dirty else {}
        full = partial(load, *args, dirty=dirty)
        if can_skip:
            plan = plan if capabilities.is_confirmed(Capability.SKIPPING, dirty) else None
            self._instead(full, partial(self._load_lightly, layers, changed), Capability.SKIPPING)
        elif dirty and last is not None:
            self._instead(full, partial(load, *args, dirty=False), Capability.SWITCHING)
        else:
            full()
        self._loads.keep(
            model,
            LastLoad(
                uuid=patcher.patches_uuid,
                patches={key: list(items) for key, items in patcher.patches.items()},
                objects=dict(patcher.object_patches),
                wrapped=bool(patcher.weight_wrapper_patches),
                layers=layers,
                small=last.small if last and plan else _SmallWeights(layers.values()),
                plan=plan,
            ),
        )
        if stale and switching and torch.is_inference_mode_enabled():
            self._refill(stale)
        return None

    def _instead(
        self, full: partial[Any], short: Callable[[], object], capability: Capability
    ) -> None:
        """The first time, the full load follows the short one, and must find nothing left to do."""
        dirty = full.keywords["dirty"]
        if capabilities.is_confirmed(capability, dirty):
            capabilities.attempt(capability, short, None)
        else:
            trial = partial(require_same_effects, self._patcher, short, full, dirty=dirty)
            capabilities.confirm(capability, trial, dirty)
        if not capabilities.is_on(capability):
            full()

    def _can_skip(self, last: LastLoad, changed: list[str]) -> bool:
        patcher, objects = self._patcher, self._patcher.object_patches
        return not (
            patcher.get_all_callbacks(CallbacksMP.ON_LOAD)
            or patcher.forced_hooks is not None
            or patcher.injections
            or patcher.weight_wrapper_patches
            or last.wrapped
            or objects.keys() != last.objects.keys()
            or any(objects[name] is not last.objects[name] for name in objects)
            or not all(self._stays_in_its_slot(last.layers, key) for key in changed)
        )

    def _stays_in_its_slot(self, layers: dict[str, nn.Module], key: str) -> bool:
        """A load patches small and resized weights itself."""
        path, _, name = key.rpartition(".")
        weight = getattr(layers.get(path), name, None)
        if name not in CAST or weight is None or not hasattr(layers[path], "_v"):
            return False
        patches = self._patcher.patches.get(key, [])
        return bool(comfy.lora.calculate_shape(patches, weight, key) == weight.shape)

    def _load_lightly(self, layers: dict[str, nn.Module], changed: list[str]) -> None:
        """What is left of a load."""
        patcher, model, device = self._patcher, self._patcher.model, self._patcher.load_device
        pins = model.dynamic_pins[device]
        for key in changed:
            path, _, name = key.rpartition(".")
            function = None
            if key in patcher.patches:
                function = comfy.model_patcher.LowVramPatch(key, patcher.patches)
                function._pin_state = pins
            setattr(layers[path], f"{name}_lowvram_function", function)
        model.current_weight_patches_uuid = patcher.patches_uuid
        # This model is now the last to be evicted, from VRAM and from pinned RAM.
        model.dynamic_vbars[device].prioritize()
        pins.update(active=True, failed=False)


def _changed_keys(old: Patches, new: Patches) -> list[str]:
    def same(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
        # The second item holds tensors, so only its identity can be compared cheaply.
        return first[1] is second[1] and (first[0], *first[2:]) == (second[0], *second[2:])

    return [
        key
        for key in {**old, **new}
        if len(before := old.get(key, ())) != len(after := new.get(key, ()))
        or not all(map(same, before, after))
    ]


def _empty_slots(layers: dict[str, nn.Module], keys: list[str]) -> dict[str, nn.Module]:
    """Whatever happens next, ComfyUI now fills these layers' slots again before it uses them."""
    paths = dict.fromkeys(key.rpartition(".")[0] for key in keys)
    found = {path: layers[path] for path in paths if hasattr(layers.get(path), SIGNATURE)}
    for layer in found.values():
        vars(layer)[SIGNATURE] = None
    return found
