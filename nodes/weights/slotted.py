"""A layer of a dynamic model that has no room in VRAM, and the pinned RAM that it comes from.

Its place in our buffer gets the bytes that its slot would have. If those are not the file's, as
with a LoRA, ComfyUI works them out once and we keep them. All that RAM is among ComfyUI's own pins,
so its limits apply, and it takes a pin back whenever it needs the room. A pin is therefore looked
up for each transfer, and never remembered.
"""

from collections.abc import Hashable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import comfy.memory_management
import comfy.model_management as mm
import torch
from torch import Tensor

from warmstart.host.weights import Slot
from warmstart.weights.formats import Weight

from ..comfyui.compat import Capability, Differs, capabilities, relying_on_internals
from . import casts, uploads
from .layers import CAST

# ComfyUI's pins for streamed layers, and for resident ones, which it gives up sooner.
_STREAMED, _RESIDENT = "weights", "weights-loaded"
_LONGEST_TAIL = 2**18  # bytes by which a pin may be too short, as when a bias is widened
_SLOT = ("_v", "_v_signature", "_v_weight", "_v_bias")


class _Kept:
    """Owns a pin, as one of ComfyUI's layers does. It stays on its layer from job to job."""

    def __init__(self, op: Any) -> None:
        self._pin_state = op._pin_state
        self._pins: dict[str, Any] = {}
        self.subset = _STREAMED
        self.contents: Hashable = None  # what the bytes in the pin were made from
        self.tail: Tensor | None = None  # those that the pin has no room for


class _Pages:
    """Stands in for a model's address range, so that ComfyUI takes our buffer for a slot."""

    def fault(self, *_: object) -> bytes:
        return b"ours"

    def unpin(self, *_: object) -> None:
        pass


class SlottedLayer:
    def __init__(
        self, op: Any, contents: Hashable, device: torch.device, dtype: torch.dtype
    ) -> None:
        """It may read the file into a pin, which ComfyUI may take from another layer for that."""
        self._op, self.size = op, int(op._v[2])
        self._device, self._dtype, self._contents = device, dtype, (contents, dtype, self.size)
        self._sources = [op.weight, op.bias]
        self._forms = comfy.memory_management.tensors_to_geometries(self._sources)
        pairs = [
            pair for pair in zip(self._sources, self._forms, strict=True) if pair[0] is not None
        ]
        is_missing = any(tensor.is_meta for tensor, _ in pairs)  # ComfyUI puts zeros there
        self.is_patched = uploads.is_patched(op)
        self._is_made = is_missing or self.is_patched or any(t.dtype != f.dtype for t, f in pairs)
        self._kept: _Kept = vars(op).setdefault("_v_kept", _Kept(op))
        if not is_missing and self._kept_pin() is None and self._own_pin() is None:
            size = comfy.memory_management.vram_aligned_size(self._sources)
            comfy.pinned_memory.pin_memory(op, subset=_STREAMED, size=size)
            if (pin := self._own_pin()) is not None:
                self._read_file(pin)
        # Under a shortage of RAM, what we kept for a LoRA may be the only pin that the layer gets.
        if not self._is_made:
            self._is_made = self._kept_pin() is not None and self._own_pin() is None

    def upload(self, place: Tensor) -> bool:
        return capabilities.attempt(Capability.STREAMING, partial(self._upload, place), False)

    def make(self, place: Tensor) -> None:
        table = vars(self._op)
        saved = {name: table.pop(name) for name in _SLOT if name in table}
        table.update(_v=(_Pages(), place.data_ptr(), self.size), _v_signature=None)
        try:
            with relying_on_internals():
                casts.fill([self._op], self._device, self._dtype)
        finally:
            for name in _SLOT:
                table.pop(name, None)
            table.update(saved)

    def keep(self, place: Tensor) -> None:
        capabilities.attempt(Capability.STREAMING, partial(self._keep, place), None)

    def fill_slot(self) -> None:
        """From what was kept, for a layer that has room in VRAM again. It needs no second merge."""
        op = self._op
        vbar, address, size = op._v
        if (serials := vbar.fault(address, size)) is None:
            return
        try:
            slot = import_module("comfy_aimdo.torch").aimdo_to_tensor(op._v, self._device)
            op._v_signature = None
            if self._upload(slot):
                (op._v_weight, op._v_bias), op._v_signature = self.tensors(slot), serials
        finally:
            vbar.unpin(address, size)

    def tensors(self, place: Tensor) -> list[Any]:
        """Its weight and its bias."""
        return list(comfy.memory_management.interpret_gathered_like(self._forms, place))

    def weights(self, op: Any, place: Tensor) -> dict[Slot, Weight]:
        slots = zip((Slot(op, name) for name in CAST), self.tensors(place), strict=True)
        return {slot: casts.as_weight(slot, t, self._dtype) for slot, t in slots if t is not None}

    def _upload(self, place: Tensor) -> bool:
        if self._is_made:
            pin = self._kept_pin() if self._kept.contents == self._contents else None
            for there, here in () if pin is None else self._pieces(pin, place):
                here.copy_(there, non_blocking=True)
            return pin is not None
        if (pin := self._own_pin()) is not None:
            place.copy_(pin, non_blocking=True)
        else:
            handle = getattr(mm.current_stream(self._device), "cuda_stream", 0)
            stream = SimpleNamespace(cuda_stream=handle, as_context=nullcontext)
            mm.cast_to_gathered(self._sources, None, non_blocking=True, stream=stream, r2=place)
        return True

    def _keep(self, place: Tensor) -> None:
        kept = self._kept
        kept.contents = None
        if self._kept_pin() is None and not self._take_over_pin(self.size - _LONGEST_TAIL):
            kept.subset = _STREAMED
            comfy.pinned_memory.pin_memory(kept, subset=_STREAMED, size=self.size)
        if (pin := self._kept_pin()) is None or pin.nbytes < self.size - _LONGEST_TAIL:
            return
        _shield(kept, kept.subset)
        rest, is_gpu = max(self.size - pin.nbytes, 0), self._device.type == "cuda"
        tail = torch.empty(rest, dtype=torch.uint8, device="cpu", pin_memory=is_gpu and rest > 0)
        kept.tail = tail if rest else None
        for there, here in self._pieces(pin, place):
            there.copy_(here, non_blocking=True)
        kept.contents = self._contents

    def _pieces(self, pin: Tensor, place: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pairs of what was kept in RAM, and where that belongs."""
        if self._kept.tail is None:
            return [(pin if len(pin) == self.size else pin[: self.size], place)]
        return [(pin, place[: len(pin)]), (self._kept.tail, place[len(pin) :])]

    def _take_over_pin(self, least: int) -> bool:
        """So that a LoRA needs no more RAM than without us. ComfyUI can read the file again."""
        op, kept = self._op, self._kept
        for subset in (_STREAMED, _RESIDENT):
            pin = comfy.pinned_memory.get_pin(op, subset=subset)
            if pin is not None and pin.nbytes >= least:
                owners, index = op._pin_state[subset][1], op._pins[subset]["stack_index"]
                owner, offset = owners[index]
                if owner is not op:
                    raise Differs("it lists its pins in another way")
                _shield(op, subset)
                owners[index], kept.subset = (kept, offset), subset
                kept._pins[subset] = op._pins.pop(subset)
                return True
        return False

    def _read_file(self, pin: Tensor) -> None:
        """A pin that exists counts as filled, so one that could not be filled must go."""
        try:
            mm.cast_to_gathered(self._sources, pin)
        except BaseException:
            self._take_over_pin(0)
            self._kept.contents = None
            raise

    def _kept_pin(self) -> Tensor | None:
        pin: Tensor | None = comfy.pinned_memory.get_pin(self._kept, subset=self._kept.subset)
        return pin

    def _own_pin(self) -> Tensor | None:
        """With the file's bytes. No other layer can take it from now on."""
        for subset in (_STREAMED, _RESIDENT):
            pin: Tensor | None = comfy.pinned_memory.get_pin(self._op, subset=subset)
            if pin is not None:
                _shield(self._op, subset)
                return pin
        return None


def was_kept(op: Any, contents: Hashable, dtype: torch.dtype) -> bool:
    return hasattr(op, "_v_kept") and op._v_kept.contents == (contents, dtype, op._v[2])


def _shield(owner: Any, subset: str) -> None:
    """ComfyUI would hand the pin to another layer and overwrite it, without waiting for us."""
    owner._pins[subset]["balancer_entry"][-1] = None
