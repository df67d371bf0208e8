"""Borrows weights from ComfyUI as its own layers would get them, LoRAs merged in.

Under dynamic VRAM `module.weight` is the unpatched weight, on the CPU. The one in use lives in the
module's slot `_v` in the model's address range (the vbar), whose pages can be evicted at any time.
"""

import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warmstart.host import Host
from warmstart.host.weights import Division, Slot, WeightSource
from warmstart.ops.context import HostLinear
from warmstart.weights.formats import Weight

from ..comfyui.compat import Capability, capabilities, relying_on_internals
from . import casts, division, formats, gguf, layout, pinning, uploads
from .formats import Arithmetic
from .layers import CAST, is_packed


class ComfyWeights(WeightSource):
    def __init__(self, patcher: Any, host: Host) -> None:
        self._host, self._device = weakref.proxy(host), host.device
        self._retry, self._dynamic = pinning.PinRetry(), bool(patcher.is_dynamic())
        self._has_claimed = False
        # A plan outlives its run, and must not keep the MODEL alive.
        self._patcher = weakref.proxy(patcher)

    @property
    def _dtype(self) -> torch.dtype:
        return self._host.compute_dtype or torch.float32

    def hold(self) -> AbstractContextManager[Hashable | None]:
        return pinning.hold(self._patcher, self._device, self._host.memory.step_bytes, self._retry)

    def streaming(self) -> AbstractContextManager[None]:
        return pinning.streaming(self._patcher, self._device)

    def epoch(self) -> Hashable:
        with relying_on_internals():
            return pinning.contents(self._patcher)

    def is_steady(self, slots: Sequence[Slot]) -> bool:
        """Eager makes a weight anew for each call if it passes through a function."""
        with relying_on_internals():
            return not any(map(uploads.has_functions, casts.ops_of(slots)))

    def in_place(self, slots: Sequence[Slot]) -> list[Any] | None:
        """Call it inside `hold`. None if eager makes one of these weights anew for each call."""
        device, dtype = self._device, self._dtype
        with casts.borrowing():
            ops = casts.ops_of(slots)
            slotted = [op for op in ops if hasattr(op, "_v")]
            is_pinned = pinning.owns(self._patcher, device, slotted)
            if not is_pinned or any(map(uploads.has_functions, ops)):
                return None
            casts.fill_empty(slotted, device, dtype)
            weights = [casts.held(slot, device, dtype) for slot in slots]
        return None if any(weight is None for weight in weights) else weights

    @contextmanager
    def lend(self, slots: Sequence[Slot]) -> Iterator[list[Weight]]:
        device, dtype = self._device, self._dtype
        with ExitStack() as stack:
            with casts.borrowing():
                ops = casts.ops_of(slots)
                own = _left_to_themselves(ops, dtype)
                settings = partial(casts.settings, dtype=dtype)
                rest = [op for op in ops if op not in own]
                cast = uploads.cast(rest, device, settings, stack, dynamic=self._dynamic)
                weights = [_lent(slot, cast, device, dtype) for slot in slots]
            yield weights

    @contextmanager
    def streamed_step(self, blocks: Iterable[Sequence[Slot]]) -> Iterator[None]:
        with ExitStack() as stack:
            begin = partial(self._begin_streamed_step, blocks, stack)
            capabilities.attempt(Capability.STREAMING, begin, None)
            yield

    def divide(self, slots: Sequence[Slot]) -> Division | None:
        if not capabilities.is_on(Capability.STREAMING):
            return None
        with casts.borrowing():
            return division.divide(slots, self._patcher, self._device, self._dtype)

    def used_as(self, slot: Slot) -> torch.dtype | None:
        # A convolution of ComfyUI-GGUF's is never rewritten, so its twin casts it in each call.
        op = slot.module
        is_plain = casts.is_cast(slot) and not is_packed(op) and not gguf.is_layer(op)
        follows_input = not isinstance(op, torch.nn.Embedding)
        return casts.compute_dtype(op, self._dtype) if is_plain and follows_input else None

    def origins(self, slot: Slot) -> list[Tensor]:
        """ComfyUI reads a slotted layer's weight only to fill the slot, which ends the epoch."""
        if casts.is_cast(slot) and hasattr(slot.module, "_v"):
            return []
        return formats.parts_of(gguf.unwrapped(slot.stored()))

    def moves_between_runs(self, slot: Slot, tensor: Tensor) -> bool:
        """Under dynamic VRAM, each load makes anew all that has no place in a slot."""
        op: Any = slot.module
        if self._dynamic:
            return not hasattr(op, "_v") or not 0 <= tensor.data_ptr() - op._v[1] < op._v[2]
        if is_packed(op):  # its scales are small, and a LoRA beside it is ours
            return tensor.data_ptr() != slot.stored().data_ptr()
        return casts.is_cast_anew(slot, self._dtype)

    def int8_linear(self) -> HostLinear | None:
        return formats.int8_linear if hasattr(torch.ops.comfy_kitchen, "int8_linear") else None

    def _begin_streamed_step(self, blocks: Iterable[Sequence[Slot]], stack: ExitStack) -> None:
        vbar = pinning.vbar_of(self._patcher, self._device)
        if vbar is None or not capabilities.is_on(Capability.PINNING):
            return
        if not self._has_claimed:
            self._has_claimed = True
            if not self._retry.was_refused:  # then it fits, and will soon be whole again
                layout.spread(self._patcher.model, vbar, map(casts.ops_of, blocks), self._device)
            layout.claim(self._patcher.model, vbar)
        stack.enter_context(uploads.without_prefetch())


def _left_to_themselves(ops: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """The layers that fetch their own weights when compiled code calls them.

    A function on one makes ComfyUI unpack it. Then all go, or each mix would need code of its own.
    """
    packed = [op for op in ops if is_packed(op) and not gguf.is_layer(op)]
    if any(uploads.has_functions(op) and formats.is_narrow(op.weight) for op in packed):
        return packed
    return [op for op in packed if formats.arithmetic_of(op, dtype) is Arithmetic.HOST]


def _lent(slot: Slot, cast: uploads.Cast, device: torch.device, dtype: torch.dtype) -> Weight:
    op: Any = slot.module
    if not casts.is_cast(slot):
        return gguf.unwrapped(slot.stored()).to(device)
    if op not in cast:
        if slot.name == "weight":
            return formats.left_to_layer(op, dtype)
        return torch.empty(op.out_features, dtype=dtype, device=device)  # it is never read
    tensor: Tensor = cast[op][CAST.index(slot.name)]
    if not is_packed(op) or slot.name != "weight":
        return tensor
    # A LoRA that was merged just now may come unrounded. Later calls get what is in the slot.
    just_merged = formats.is_quantised(op.weight) and not formats.is_quantised(tensor)
    resident = casts.resident(slot) if just_merged and hasattr(op, "_v") else None
    return casts.in_format(op, tensor if resident is None else resident, dtype)
