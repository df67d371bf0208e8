"""A layer that ComfyUI keeps in RAM when dynamic VRAM is off, as it always is for GGUF.

It is uploaded from where it lies. A LoRA that is to be merged is merged once, as for a layer in
VRAM, and we keep the result for as long as RAM is plentiful.
"""

import operator
import weakref
from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import Any

import comfy.lora
import comfy.model_management as mm
import psutil
import torch
from torch import Tensor

from warmstart.host.weights import Slot
from warmstart.torchutil.writes import TensorWatch, can_watch
from warmstart.weights.formats import Packed, Weight
from warmstart.weights.ring import ALIGNMENT

from ..comfyui.compat import Capability, capabilities
from . import casts, formats, gguf, uploads
from .layers import CAST

_SMALL = 64 * 2**10  # bytes; such a part stays in VRAM for the run, rather than cost a call
#: Shares of RAM that must be free to make a copy, and to keep them. ComfyUI never asks for ours.
_TO_MAKE, _TO_KEEP = 0.25, 0.125


class OffloadedLayer:
    """It refers to the layer's weights, but not to the layer."""

    def __init__(self, op: Any, in_ram: dict[str, Weight], contents: Hashable) -> None:
        self.contents = contents
        self._in_ram, self._stored = in_ram, {name: getattr(op, name) for name in in_ram}
        self._parts = [t for t in self._all_parts() if t.nbytes > _SMALL]
        sizes = (part.nbytes + -part.nbytes % ALIGNMENT for part in self._parts)
        *self._offsets, self.size = accumulate(sizes, initial=0)
        self._pinned: list[Tensor] = []
        weakref.finalize(self, _unpin, self._pinned).atexit = False
        self.pin()
        stored = self._stored.values()
        origins = [part for tensor in stored for part in formats.parts_of(gguf.unwrapped(tensor))]
        self._watch = TensorWatch(writes=origins, moves=stored)

    def pin(self) -> None:
        if not self._pinned:
            self._pinned.extend(filter(_pin, self._parts))

    def unpin(self) -> None:
        _unpin(self._pinned)

    def holds(self, op: Any) -> bool:
        same = all(getattr(op, name) is stored for name, stored in self._stored.items())
        return same and not self._watch.changed()

    def upload(self, place: Tensor) -> bool:
        for target, part in zip(self._parts_in(place), self._parts, strict=True):
            target.copy_(part, non_blocking=True)
        return True

    def make(self, place: Tensor) -> None:
        self.upload(place)

    def keep(self, place: Tensor) -> None:
        """Its final bytes are in RAM from the start."""

    def tensors(self, place: Tensor) -> list[Any]:
        """Its weight and its bias. A weight of GGUF's is in one of our formats already."""
        large = iter(self._parts_in(place))
        parts = (
            next(large) if t.nbytes > _SMALL else t.to(place.device, non_blocking=True)
            for t in self._all_parts()
        )
        found = {name: _rebuilt(weight, parts) for name, weight in self._in_ram.items()}
        return [found.get(name) for name in CAST]

    def _all_parts(self) -> list[Tensor]:
        return [part.detach() for weight in self._in_ram.values() for part in _parts_of(weight)]

    def _parts_in(self, place: Tensor) -> list[Tensor]:
        return [
            place[start : start + part.nbytes].view(part.dtype).view(part.shape)
            for start, part in zip(self._offsets, self._parts, strict=True)
        ]


class OffloadedLayers:
    """Keeps them from job to job."""

    def __init__(self) -> None:
        self._layers: weakref.WeakKeyDictionary[Any, OffloadedLayer] = weakref.WeakKeyDictionary()

    def get(
        self, op: Any, patcher: Any, contents: Hashable, dtype: torch.dtype, merged: bool
    ) -> OffloadedLayer | None:
        """None if only ComfyUI can make its weights, or if a merged copy has no room."""
        merged = merged and uploads.has_functions(op)
        contents = contents, dtype, merged
        if not _has_only_loras(op, patcher):
            return None
        if (known := self._layers.get(op)) and known.contents == contents:
            known.pin()
            if known.holds(op):
                return known
        known = None  # its pins must go before the same memory is pinned again
        self._layers.pop(op, None)
        if merged and _free_ram() < _TO_MAKE:
            return None
        slots = [Slot(op, name) for name in CAST if getattr(op, name) is not None]
        tensors = {slot: _merged(slot, patcher) if merged else slot.stored() for slot in slots}
        if gguf.is_layer(op):  # the pack's LoRAs are uploaded among these weights' tensors
            tensors = {slot: casts.as_weight(slot, t, dtype) for slot, t in tensors.items()}
        in_ram: dict[str, Weight] = {slot.name: tensor for slot, tensor in tensors.items()}
        return self._layers.setdefault(op, OffloadedLayer(op, in_ram, contents))

    def trim(self) -> None:
        """Drops what ComfyUI has since moved or replaced, and everything if RAM is short.

        A model that was unloaded keeps its copies, but leaves the pinned RAM to the next one.
        """
        everything = bool(self._layers) and _free_ram() < _TO_KEEP
        for op, layer in list(self._layers.items()):
            if everything or not layer.holds(op):
                del self._layers[op]
            elif not hasattr(op, "prev_comfy_cast_weights"):  # only an offloading load sets it
                layer.unpin()

    def clear(self) -> None:
        self._layers.clear()


def _parts_of(weight: Weight) -> list[Tensor]:
    return weight.tensors() if isinstance(weight, Packed) else formats.parts_of(weight)


def _rebuilt(weight: Weight, parts: Iterator[Tensor]) -> Any:
    if isinstance(weight, Packed):
        return weight.with_tensors(parts)
    return formats.joined(weight, [next(parts) for _ in formats.parts_of(weight)])


def _has_only_loras(op: Any, patcher: Any) -> bool:
    """Those of this patcher, that is, and none that resizes a weight."""
    for name in CAST:
        if not (functions := getattr(op, f"{name}_function")):
            continue
        first = functions[0]
        if len(functions) > 1 or not getattr(first, "is_lowvram_patch", False):
            return False
        patches, own = first.patches[first.key], patcher.patches.get(first.key, ())
        if len(patches) != len(own) or not all(map(operator.is_, patches, own)):
            return False
        weight = getattr(op, name)
        if comfy.lora.calculate_shape(patches, weight, first.key) != weight.shape:
            return False
    return True


def _merged(slot: Slot, patcher: Any) -> Any:
    stored = slot.stored()
    if not (functions := getattr(slot.module, f"{slot.name}_function")):
        return stored
    merged = patcher.patch_weight_to_device(
        functions[0].key, device_to=patcher.load_device, return_weight=True
    )
    return merged.to(stored.device)


def _free_ram() -> float:
    ram = psutil.virtual_memory()
    return float(ram.available / ram.total)


def _pin(part: Tensor) -> bool:
    """Within ComfyUI's limit. Memory that torch does not own, such as a file's, cannot be."""

    def pin() -> bool:
        has_room = mm.TOTAL_PINNED_MEMORY + part.nbytes <= mm.MAX_PINNED_MEMORY
        return bool(has_room and can_watch(part) and mm.pin_memory(part))

    return capabilities.attempt(Capability.STREAMING, pin, False)


def _unpin(parts: list[Tensor]) -> None:
    while parts:
        mm.unpin_memory(parts.pop())
