"""Divides a block's layers into those that ComfyUI has in VRAM and those that we stream."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warmstart.host.weights import Slot, StreamedLayer
from warmstart.torchutil import devices
from warmstart.torchutil.writes import TensorWatch, storage_start
from warmstart.weights.formats import Packed, Patched, Route, Weight, tensors_of

from ..comfyui.compat import Capability, capabilities, relying_on_internals
from ..comfyui.services import services
from . import casts, formats, gguf, pinning, uploads
from .layers import CAST, is_packed
from .offloaded import OffloadedLayer, OffloadedLayers
from .patches import StreamedPatches, function_of
from .slotted import SlottedLayer, was_kept

Layer = SlottedLayer | OffloadedLayer


class ComfyDivision:
    def __init__(
        self,
        slots: Sequence[Slot],
        streamed: dict[Any, Layer],
        beside: dict[Any, StreamedPatches],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._slots, self._layers, self._device, self._dtype = slots, streamed, device, dtype
        self._beside = beside
        # Patches may lie in unpinned RAM, and Python then waits for all uploads before theirs.
        self.streamed: list[StreamedLayer] = [*beside.values(), *streamed.values()]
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
        rest = iter(places)
        patches = {op: next(rest) for op in self._beside}
        with relying_on_internals():
            found: dict[Slot, Any] = {}
            for (op, layer), place in zip(self._layers.items(), rest, strict=True):
                found |= zip((Slot(op, name) for name in CAST), layer.tensors(place), strict=True)
            tensors = {s: found[s] if s in found else casts.resident(s) for s in self._slots}
            if any(t is None or t.device != self._device for t in tensors.values()):
                return None
            weights = self._in_formats(tensors, patches)
        in_place = set(map(storage_start, tensors_of(weights)))
        copied = [part for part in parts if storage_start(part) not in in_place]
        self._watch = TensorWatch(writes=copied, moves=stored)
        return weights

    def _in_formats(self, tensors: dict[Slot, Any], patches: dict[Any, Tensor]) -> list[Weight]:
        dtype = self._dtype
        weights = {
            slot: tensor if isinstance(tensor, Packed) else casts.as_weight(slot, tensor, dtype)
            for slot, tensor in tensors.items()
        }
        # A patch changes the arithmetic of a traced layer. Then all go to ComfyUI's operator, or
        # each mix would need code of its own.
        if any(_route(weights[Slot(op, "weight")]) is Route.TRACED for op in patches):
            for slot in [it for it in weights if it.name == "weight" and is_packed(it.module)]:
                weights[slot] = formats.hosted(slot.module, tensors[slot], dtype)
        for op, place in patches.items():
            slot, bias, read = Slot(op, "weight"), Slot(op, "bias"), self._beside[op].read
            used = casts.compute_dtype(op, dtype)
            if _route(weights[slot]) is Route.HOST:
                weights[slot] = formats.hosted(op, tensors[slot], dtype, (place, read))
            else:
                weights[slot] = Patched(tuple(op.weight.shape), used, weights[slot], place, read)
            if function := function_of(op, "bias"):
                weights[bias] = function(tensors[bias].to(used, copy=True))
        return [weights[slot] for slot in self._slots]


def _route(weight: Weight) -> Route | None:
    return weight.route if isinstance(weight, Packed) else None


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
    contents, kept = pinning.contents(patcher), services.ram_cache(OffloadedLayers)
    streamed: dict[Any, Layer] = {}
    for op in away:
        merged = not _stays_unrounded(op, dtype)
        if (layer := kept.get(op, patcher, contents, dtype, merged)) is None:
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

    def describe() -> ComfyDivision | None:
        if (layers := _slotted_layers(refused, contents, device, dtype)) is None:
            return None
        unrounded = [op for op in (*away, *refused) if _stays_unrounded(op, dtype)]
        beside = {op: StreamedPatches(op, contents, device) for op in unrounded}
        return ComfyDivision(slots, streamed | layers, beside, device, dtype)

    return capabilities.attempt(Capability.STREAMING, describe, None)


def _stays_unrounded(op: Any, dtype: torch.dtype) -> bool:
    """Whether ComfyUI computes with a wider merge than fits the layer's bytes, if it streams it."""
    if gguf.is_layer(op):
        return False
    if not hasattr(op, "_v"):
        return formats.is_narrow(op.weight) and uploads.has_functions(op)
    # `weight` has the file's type, and the loader's `weight_dtype` can give the slot another.
    is_narrow = formats.is_quantised(op.weight) or casts.stored_dtype(op) in formats.FP8
    rounds = is_packed(op) and formats.rounds_a_merge(op, dtype)
    return is_narrow and uploads.is_patched(op) and not rounds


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
    merged = {op: not _stays_unrounded(op, dtype) for op in ops}
    for op in sorted(ops, key=lambda op: op._v[2]):
        is_patched = merged[op] and uploads.is_patched(op)
        layout = getattr(op.weight, "layout_cls", None)
        case = is_patched, op.weight.dtype, casts.stored_dtype(op), layout
        trial = partial(_try_layer, op, contents, device, dtype, merged[op])
        if not capabilities.confirm(Capability.STREAMING, trial, case):
            return None
    return {op: SlottedLayer(op, contents, device, dtype, merged[op]) for op in ops}


def _try_layer(
    op: Any, contents: Hashable, device: torch.device, dtype: torch.dtype, merged: bool
) -> None:
    """It must arrive as ComfyUI casts it, the first time and then from what was kept."""
    layer = SlottedLayer(op, contents, device, dtype, merged)
    with uploads.unpatched([] if merged else [op]):
        expected = uploads.alone(op, device, partial(casts.settings, dtype=dtype, keep_format=True))
    for _ in range(2):
        place = torch.zeros(layer.size, dtype=torch.uint8, device=device)
        devices.synchronize(device)
        if not layer.upload(place):
            layer.make(place)
            layer.keep(place)
        uploads.require_same(op, layer.tensors(place), expected)
