"""Streams a layer's patches beside its 8-bit weight, where ComfyUI would not round their merge.

Such a merge fits only 16 bits. To keep it would double the bytes on the bus, and to round it would
move the picture by several percent. So a LoRA's product is added where the weight is widened.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import comfy.lora
import torch
from torch import Tensor

from warmstart.weights.formats import Change

from ..comfyui import compat
from ..comfyui.compat import Capability, Differs, capabilities
from . import pins

LORA = compat.class_named("comfy.weight_adapter.lora.LoRAAdapter")


class LowRank(NamedTuple):
    """A patch that only adds `scale * up @ down` to a range of a weight's rows or columns."""

    up: Tensor
    down: Tensor
    scale: float
    axis: int
    first: int
    length: int

    def add_to(self, weight: Tensor) -> Tensor:
        part = weight.narrow(self.axis, self.first, self.length)
        part.addmm_(self.up.to(part.dtype), self.down.to(part.dtype), alpha=self.scale)
        return weight


def low_rank(patch: Sequence[Any], shape: Sequence[int]) -> LowRank | None:
    strength, adapter, strength_model, offset, function = patch
    if type(adapter) is not LORA or strength_model != 1 or function is not None:
        return None
    up, down, alpha, *extras = adapter.weights
    axis, first, length = offset or (0, 0, shape[0])
    part = [length if index == axis else size for index, size in enumerate(shape)]
    if any(extra is not None for extra in extras) or (up.ndim, down.ndim) != (2, 2):
        return None
    if [len(up), down.shape[1]] != part or up.shape[1] != len(down):
        return None
    scale = strength * (1 if alpha is None else alpha / len(down))
    return LowRank(up, down, scale, axis, first, length)


def function_of(op: Any, name: str) -> Any:
    """What ComfyUI merges into this weight or bias whenever it uploads it, if anything."""
    if hasattr(op, "_v"):
        return getattr(op, f"{name}_lowvram_function", None)
    return next(iter(getattr(op, f"{name}_function")), None)


class StreamedPatches:
    """Those of one weight, if it has any, laid out as in ComfyUI's own buffers."""

    def __init__(self, op: Any, contents: Hashable, device: torch.device) -> None:
        self._function = function = function_of(op, "weight")
        self._shape, self._device = tuple(op.weight.shape), device
        self.size: int = function.memory_required() if function else 0
        self._contents, self._kept = (contents, self.size), None
        if self.size and hasattr(function, "_pin_state"):
            self._kept = vars(op).setdefault("_v_patches", pins.Owner(op))
            if self._pin() is None:
                self._fill_a_pin(self._kept)

    def _fill_a_pin(self, kept: pins.Owner) -> None:
        """ComfyUI drops its pins for patches after each node, so ours is among those for weights.

        One of those cannot go alone. If it is too short, these patches get ComfyUI's kind.
        """
        fill = partial(self._function.prepare, stream=None, copy=True, commit=False)
        if (pin := pins.shielded(kept, [kept.subset])) is not None and len(pin) < self.size:
            pins.create(self._function, pins.PATCHES[0], self.size, fill)
            return
        kept.contents = None
        pins.create(kept, kept.subset, self.size, fill)
        kept.contents = self._contents

    def upload(self, place: Tensor) -> bool:
        return not self.size or capabilities.attempt(
            Capability.STREAMING, partial(self._upload, place), False
        )

    def make(self, place: Tensor) -> None:
        with compat.relying_on_internals():
            self._function.prepare(place, None, copy=True, commit=False)

    def keep(self, place: Tensor) -> None:
        """RAM has them already."""

    def read(self, place: Tensor) -> list[Change]:
        """What each does to the dense weight, whenever `place` has their bytes."""
        if (function := self._function) is None:
            return []
        with compat.relying_on_internals():
            there = function.prepare(place, None, copy=False, commit=False)
            return [_change(patch, function.key, self._shape) for patch in there]

    def _upload(self, place: Tensor) -> bool:
        if (pin := self._pin()) is not None:
            place.copy_(pin, non_blocking=True)
        else:
            self._function.prepare(place, pins.this_stream(self._device), copy=True, commit=False)
        return True

    def _pin(self) -> Tensor | None:
        kept = self._kept
        pin = kept and kept.contents == self._contents and pins.shielded(kept, [kept.subset])
        if isinstance(pin, Tensor):
            return pin[: self.size]
        return pins.shielded(self._function, pins.PATCHES)


def _change(patch: Sequence[Any], key: str, shape: Sequence[int]) -> Change:
    factors = low_rank(patch, shape)
    if factors is not None and capabilities.verdict(Capability.FORMATS, LowRank, _try, False):
        return factors.add_to
    return partial(_by_host, patch, key)


def _by_host(patch: Sequence[Any], key: str, weight: Tensor) -> Any:
    return comfy.lora.calculate_weight([patch], weight, key, weight.dtype)


def _try() -> bool:
    generator = torch.Generator().manual_seed(0)
    up, down, weight = (
        torch.randn(size, generator=generator, device="cpu").float()
        for size in ((2, 3), (3, 8), (4, 8))
    )
    patch = 0.7, LORA(set(), (up, down, 1.5, None, None, None)), 1.0, (0, 1, 2), None
    factors, theirs = low_rank(patch, weight.shape), _by_host(patch, "weight", weight.clone())
    if factors is None or not torch.allclose(factors.add_to(weight), theirs, atol=1e-3):
        raise Differs("it merges a LoRA in another way")
    return True
