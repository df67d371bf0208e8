"""Divides a block's layers into those that ComfyUI has in VRAM and those that we stream."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warmstart.host.weights import Slot
from warmstart.torchutil import devices
from warmstart.torchutil.writes import TensorWatch, storage_start
from warmstart.weights.formats import Weight, tensors_of

from ..comfyui.compat import Capability, capabilities, relying_on_internals
from ..comfyui.services import services
from . import casts, formats, gguf, pinning, uploads
from .layers import is_packed
from .offloaded import OffloadedLayer, OffloadedLayers
from .slotted import SlottedLayer, was_kept

Layer = SlottedLayer | OffloadedLayer


class ComfyDivision:
    def __init__(
        self,
        slots: Sequence[Slot],
        streamed: dict[Any, Layer],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._slots, self._layers, self._device, self._dtype = slots, streamed, device, dtype
        self.streamed = list(streamed.values())
        self._offloaded = {op: it for op, it in streamed.items() if isinstance(it, OffloadedLayer)}
        staying = [op for op in casts.ops_of(slots) if op not in streamed]
        self._pages = pinning.Pages([op for op in staying if hasattr(op, "_v")])
        self._small = [
            slot
            for slot in slots
            if not (casts.is_cast(slot) and (slot.module in streamed or hasattr(slot.module, "_v")))
        ]
        self._watch = TensorWatch()

    def pin(self) -> bool:
        if self._watch.changed() or not all(it.holds(op) for op, it in self._offloaded.items()):
            return False
        if any("_prefetch" in vars(op) for op in self._layers):  # a merge would go to its buffer
            return False
        return capabilities.attempt(Capability.STREAMING, self._pages.pin, False)

    def unpin(self) -> None:
        self._pages.unpin()

    def weights(self, places: Sequence[Tensor]) -> list[Weight] | None:
        # Some of these are copied for a cast, and the rest are known by their addresses.
        stored = [slot.stored() for slot in self._small]
        parts = [part for tensor in stored for part in formats.parts_of(gguf.unwrapped(tensor))]
        found: dict[Slot, Weight | None] = {}
        with relying_on_internals():
            for (op, layer), place in zip(self._layers.items(), places, strict=True):
                found |= layer.weights(op, place)
            for slot in self._slots:
                if slot not in found:
                    found[slot] = casts.held(slot, self._device, self._dtype)
        weights = [weight for slot in self._slots if (weight := found[slot]) is not None]
        if len(weights) < len(self._slots):
            return None
        in_place = set(map(storage_start, tensors_of(weights)))
        copied = [part for part in parts if storage_start(part) not in in_place]
        self._watch = TensorWatch(writes=copied, moves=stored)
        return weights


def divide(
    slots: Sequence[Slot], patcher: Any, device: torch.device, dtype: torch.dtype
) -> ComfyDivision | None:
    """Fills the slots of the layers that stay. Raises `Unsupported`."""
    ops = [op for op in casts.ops_of(slots) if op.weight is not None]
    slotted = [op for op in ops if hasattr(op, "_v")]
    away = [op for op in ops if op not in slotted and op.weight.device != device]
    if pinning.has_hooks(patcher) or any(uploads.has_functions(op) for op in ops if op not in away):
        return None
    if slotted and not _can_be_divided(slotted, patcher, device):
        return None
    if any(_stays_unrounded(op, dtype) for op in away):
        return None
    contents, kept = pinning.contents(patcher), services.ram_cache(OffloadedLayers)
    streamed: dict[Any, Layer] = {}
    for op in away:
        if (layer := kept.get(op, patcher, contents, dtype)) is None:
            return None
        streamed[op] = layer
    staying = [op for op in slotted if pinning.signature(op) is not None]
    for op in staying:
        if was_kept(op, contents, dtype) and not pinning.is_filled(op):
            refill = partial(_fill_from_ram, op, contents, device, dtype)
            capabilities.attempt(Capability.STREAMING, refill, None)
    casts.fill_empty(staying, device, dtype)
    # A merge needs VRAM, so only now is it known which layers stay.
    refused = [op for op in slotted if not pinning.is_filled(op)]
    if any(_stays_unrounded(op, dtype) for op in refused):
        return None
    describe = partial(_slotted_layers, refused, contents, device, dtype)
    layers = capabilities.attempt(Capability.STREAMING, describe, None)
    return None if layers is None else ComfyDivision(slots, streamed | layers, device, dtype)


def _stays_unrounded(op: Any, dtype: torch.dtype) -> bool:
    """Whether ComfyUI computes with a wider merge than fits the layer's bytes, when it streams it.

    To keep that merge in those bytes would move the picture by several percent.
    """
    if not formats.is_narrow(op.weight) or gguf.is_layer(op):
        return False
    if not hasattr(op, "_v"):
        return uploads.has_functions(op)
    rounds = is_packed(op) and formats.arithmetic_of(op, dtype) is formats.Arithmetic.ROUNDED
    return uploads.is_patched(op) and not rounds


def _can_be_divided(slotted: Sequence[Any], patcher: Any, device: torch.device) -> bool:
    """Not while the model's own loop has fetched them."""
    if not capabilities.is_on(Capability.PINNING) or not pinning.owns(patcher, device, slotted):
        return False
    return not any(hasattr(op, "_prefetch") or op.weight.device == device for op in slotted)


def _fill_from_ram(op: Any, contents: Hashable, device: torch.device, dtype: torch.dtype) -> None:
    SlottedLayer(op, contents, device, dtype).fill_slot()


def _slotted_layers(
    ops: Sequence[Any], contents: Hashable, device: torch.device, dtype: torch.dtype
) -> dict[Any, Layer] | None:
    for op in sorted(ops, key=lambda op: op._v[2]):
        case = uploads.is_patched(op), op.weight.dtype, getattr(op.weight, "layout_cls", None)
        trial = partial(_try_layer, op, contents, device, dtype)
        if not capabilities.confirm(Capability.STREAMING, trial, case):
            return None
    return {op: SlottedLayer(op, contents, device, dtype) for op in ops}


def _try_layer(op: Any, contents: Hashable, device: torch.device, dtype: torch.dtype) -> None:
    """It must arrive as ComfyUI casts it, the first time and then from what was kept."""
    layer = SlottedLayer(op, contents, device, dtype)
    expected = uploads.alone(op, device, partial(casts.settings, dtype=dtype, keep_format=True))
    for _ in range(2):
        place = torch.zeros(layer.size, dtype=torch.uint8, device=device)
        devices.synchronize(device)
        if not layer.upload(place):
            layer.make(place)
            layer.keep(place)
        uploads.require_same(op, layer.tensors(place), expected)
