"""A layer of a dynamic model that has no room in VRAM, and the pinned RAM that it comes from.

Its place in our buffer gets the bytes that its slot would have. If those are not the file's, as
with a LoRA, ComfyUI works them out once and we keep them. All that RAM is among ComfyUI's own pins,
so its limits apply, and it takes a pin back whenever it needs the room. A pin is therefore looked
up for each transfer, and never remembered.
"""

from collections.abc import Hashable
from functools import partial
from importlib import import_module
from typing import Any

import comfy.memory_management
import comfy.model_management as mm
import torch
from torch import Tensor

from ..comfyui.compat import Capability, capabilities, relying_on_internals
from . import casts, pins, uploads

_STREAMED = pins.WEIGHTS[0]
_LONGEST_TAIL = 2**18  # bytes by which a pin may be too short, as when a bias is widened
_SLOT = ("_v", "_v_signature", "_v_weight", "_v_bias")


class _Pages:
    """Stands in for a model's address range, so that ComfyUI takes our buffer for a slot."""

    def fault(self, *_: object) -> bytes:
        return b"ours"

    def unpin(self, *_: object) -> None:
        pass


class SlottedLayer:
    def __init__(
        self,
        op: Any,
        contents: Hashable,
        device: torch.device,
        dtype: torch.dtype,
        merged: bool = True,
    ) -> None:
        """It may read the file into a pin, which ComfyUI may take from another layer for that.

        Unless `merged`, its bytes leave out its patches.
        """
        self._op, self.size, self._merged = op, int(op._v[2]), merged
        self._device, self._dtype = device, dtype
        self._contents = contents, dtype, self.size, merged
        self._sources = [op.weight, op.bias]
        self._forms = comfy.memory_management.tensors_to_geometries(self._sources)
        pairs = [
            pair for pair in zip(self._sources, self._forms, strict=True) if pair[0] is not None
        ]
        is_missing = any(tensor.is_meta for tensor, _ in pairs)  # ComfyUI puts zeros there
        is_patched = merged and uploads.is_patched(op)
        self._is_made = is_missing or is_patched or any(t.dtype != f.dtype for t, f in pairs)
        self._kept: pins.Owner = vars(op).setdefault("_v_kept", pins.Owner(op))
        if not is_missing and self._kept_pin() is None and self._own_pin() is None:
            size = comfy.memory_management.vram_aligned_size(self._sources)
            pins.create(op, _STREAMED, size, partial(mm.cast_to_gathered, self._sources))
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
            with relying_on_internals(), uploads.unpatched([] if self._merged else [self._op]):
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

    def _upload(self, place: Tensor) -> bool:
        if self._is_made:
            pin = self._kept_pin() if self._kept.contents == self._contents else None
            for there, here in () if pin is None else self._pieces(pin, place):
                here.copy_(there, non_blocking=True)
            return pin is not None
        if (pin := self._own_pin()) is not None:
            place.copy_(pin, non_blocking=True)
        else:
            stream = pins.this_stream(self._device)
            mm.cast_to_gathered(self._sources, None, non_blocking=True, stream=stream, r2=place)
        return True

    def _keep(self, place: Tensor) -> None:
        kept = self._kept
        kept.contents = None
        if self._kept_pin() is None and not self._take_over_pin():
            kept.subset = _STREAMED
            comfy.pinned_memory.pin_memory(kept, subset=_STREAMED, size=self.size)
        if (pin := self._kept_pin()) is None or pin.nbytes < self.size - _LONGEST_TAIL:
            return
        pins.shield(kept, kept.subset)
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

    def _take_over_pin(self) -> bool:
        """So that a LoRA needs no more RAM than without us. ComfyUI can read the file again."""
        op, kept = self._op, self._kept
        for subset in pins.WEIGHTS:
            pin = comfy.pinned_memory.get_pin(op, subset=subset)
            if pin is not None and pin.nbytes >= self.size - _LONGEST_TAIL:
                pins.hand_over(op, kept, subset)
                kept.subset = subset
                return True
        return False

    def _kept_pin(self) -> Tensor | None:
        pin: Tensor | None = comfy.pinned_memory.get_pin(self._kept, subset=self._kept.subset)
        return pin

    def _own_pin(self) -> Tensor | None:
        """With the file's bytes."""
        return pins.shielded(self._op, pins.WEIGHTS)


def was_kept(op: Any, contents: Hashable, dtype: torch.dtype) -> bool:
    """Whether RAM has the bytes that its slot would have."""
    return hasattr(op, "_v_kept") and op._v_kept.contents == (contents, dtype, op._v[2], True)
