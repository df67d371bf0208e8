"""Borrows weights from ComfyUI as its own layers would get them, LoRAs merged in.

Under dynamic VRAM `module.weight` is the unpatched weight, on the CPU. The one in use lives in the
module's slot `_v` in the model's address range (the vbar), whose pages can be evicted at any time.

Weights that do not stay in VRAM arrive a block at a time, on ComfyUI's rotating transfer streams.
Python runs ahead of the GPU, so a block's transfer overlaps the work of the one before it.
"""

import math
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import comfy.model_management as mm
import comfy.model_prefetch
import comfy.ops
import torch
from torch import Tensor

from warmstart import devices
from warmstart.errors import Unsupported
from warmstart.host import Slot
from warmstart.memory import RESERVE

from .compatibility import relying_on_internals
from .layers import CAST, is_comfy_op, unwrapped

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_RECOUNT = 2.0  # seconds between two of ComfyUI's counts of free VRAM


class Appeal:
    """When to ask again for pages that fit but were refused: once a run, after a new count.

    A count from the middle of a VAE's call is gigabytes short, and a refusal lasts for the run.
    """

    def __init__(self) -> None:
        self._due: float | None = None

    def is_due(self) -> bool:
        """Call it after each refusal."""
        now = time.monotonic()
        if self._due is None:
            self._due = now + _RECOUNT
        if now < self._due:
            return False
        self._due = math.inf
        return True


@contextmanager
def hold(
    patcher: Any, device: torch.device, step_memory: float, appeal: Appeal
) -> Iterator[Hashable | None]:
    """Pins the whole model for a step. The epoch changes whenever its contents may have."""
    with ExitStack() as stack:
        with relying_on_internals():
            epoch = _pin(patcher, device, step_memory, appeal, stack)
        yield epoch


def contents(patcher: Any) -> Hashable:
    # Hook LoRAs are written into the weights in place, between two calls of one step.
    hooked = patcher.hook_patches or patcher.current_hooks is not None
    return object() if hooked else patcher.model.current_weight_patches_uuid


def _vbar(patcher: Any, device: torch.device) -> Any:
    vbar = patcher.model.dynamic_vbars.get(device) if patcher.is_dynamic() else None
    return vbar if vbar is not None and vbar.offset else None


def _pin(
    patcher: Any, device: torch.device, step_memory: float, appeal: Appeal, stack: ExitStack
) -> Hashable:
    if (vbar := _vbar(patcher, device)) is None:
        return (contents(patcher),)
    # Pinned pages cannot make way for activations, so pin only if both fit. The patcher counts
    # every page that could be evicted as free, ours included.
    size = vbar.offset
    needed = size + step_memory + RESERVE
    surely_free = devices.free_bytes(device) + vbar.loaded_size()  # ten times quicker
    fits = surely_free > needed or patcher.get_free_memory(device) > needed
    serials = vbar.fault(vbar.base_addr, size) if fits else None
    if serials is None and fits and appeal.is_due():
        vbar.set_watermark(vbar.max_size)  # ComfyUI lowers it again if VRAM really is short
        serials = vbar.fault(vbar.base_addr, size)
    if serials is None:
        return None
    stack.callback(vbar.unpin, vbar.base_addr, size)  # an eviction waits for work in flight
    # An eviction looks on until it frees a page, and every pinned one that it passes is lost too.
    vbar.set_watermark_limit(size)
    stack.callback(vbar.set_watermark_limit, 0)
    return (contents(patcher), bytes(serials))


@contextmanager
def streaming(patcher: Any, device: torch.device) -> Iterator[None]:
    """Empties the model's pages, and keeps them empty meanwhile."""
    with ExitStack() as stack:
        with relying_on_internals():
            if (vbar := _vbar(patcher, device)) is not None:
                stack.callback(vbar.prioritize)  # which lifts the watermark again
                vbar.free_memory(vbar.max_size)
                vbar.set_watermark(0)
        yield


def is_steady(slots: Sequence[Slot]) -> bool:
    """Eager makes a weight anew for each call if it passes through a function."""
    with relying_on_internals():
        return not any(map(_has_functions, _ops(slots)))


def _has_functions(op: Any) -> bool:
    return bool(op.weight_function or op.bias_function)


def evict_idle(device: torch.device, size: float) -> None:
    """Frees pages of dynamic models that this run does not use, longest unused first."""
    with suppress(Unsupported), relying_on_internals():
        entries = [entry for entry in mm.current_loaded_models if not entry.currently_used]
        patchers = [e.model for e in entries if e.model is not None and e.model.is_dynamic()]
        vbars = [vbar for p in patchers if (vbar := p.model.dynamic_vbars.get(device))]
        if sum(vbar.loaded_size() for vbar in vbars) >= size:
            for vbar in reversed(vbars):
                size -= vbar.free_memory(size) if size > 0 else 0


def in_place(slots: Sequence[Slot], device: torch.device, dtype: torch.dtype) -> list[Any] | None:
    """Call it inside `hold`. None if eager makes one of these weights anew for each call."""
    with relying_on_internals():
        ops = _ops(slots)
        if any(map(_has_functions, ops)):
            return None
        fill([op for op in ops if hasattr(op, "_v") and not _is_filled(op)], device, dtype)
        tensors = [unwrapped(_home(slot)) for slot in slots]
    for index, (slot, tensor) in enumerate(zip(slots, tensors, strict=True)):
        if tensor is None or tensor.device != device:
            return None
        if is_cast_anew(slot, dtype):
            tensors[index] = tensor.to(compute_dtype(slot.module, dtype))
        elif _is_cast(slot) and tensor.dtype not in (compute_dtype(slot.module, dtype), *_FP8):
            return None
    return tensors


def is_cast_anew(slot: Slot, dtype: torch.dtype) -> bool:
    """ComfyUI leaves a norm's weights in their file's type. `in_place` gives a copy of those."""
    if not _is_cast(slot) or hasattr(slot.module, "_v"):
        return False
    weight = slot.stored()
    return weight.ndim == 1 and weight.dtype not in (compute_dtype(slot.module, dtype), *_FP8)


def fill(ops: Sequence[Any], device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Has ComfyUI load and patch these layers' slots. Without a `dtype` nothing is cast."""
    with ExitStack() as stack:
        _fetch_slots(ops, device, stack)
        for op in ops:
            _cast(op, op, device, dtype or stored_dtype(op))


@contextmanager
def lend(slots: Sequence[Slot], device: torch.device, dtype: torch.dtype) -> Iterator[list[Tensor]]:
    with ExitStack() as stack:
        with relying_on_internals():
            ops = _ops(slots)
            _fetch_slots([op for op in ops if hasattr(op, "_v")], device, stack)
            sources = _fetch_offloaded([op for op in ops if not hasattr(op, "_v")], device, stack)
            cast = {op: _cast(op, sources.get(op, op), device, dtype) for op in ops}
            tensors = [unwrapped(_lent(slot, cast, device)) for slot in slots]
        yield tensors


def _lent(slot: Slot, cast: dict[Any, tuple[Any, Any]], device: torch.device) -> Tensor:
    if not _is_cast(slot):
        return slot.stored().to(device)
    tensor: Tensor = cast[slot.module][CAST.index(slot.name)]
    return tensor


def _is_cast(slot: Slot) -> bool:
    return slot.name in CAST and is_comfy_op(slot.module)


def _ops(slots: Sequence[Slot]) -> list[Any]:
    return list({slot.module: None for slot in slots if _is_cast(slot)})


def signature(op: Any) -> Any:
    """What `_v_signature` must be for the slot to count as filled. None if it is not resident."""
    vbar, address, size = op._v
    serials = vbar.fault(address, size)
    if serials is not None:
        vbar.unpin(address, size)
    return serials


def _is_filled(op: Any) -> bool:
    now = None if op._v_signature is None else signature(op)
    return now is not None and bytes(now) == bytes(op._v_signature)


def _fetch_slots(ops: Sequence[Any], device: torch.device, stack: ExitStack) -> None:
    """One transfer for a whole block. Separate ones would overwrite each other's buffer."""
    ops = [op for op in ops if not hasattr(op, "_prefetch")]  # the model's own prefetch has those
    if ops:
        stack.callback(comfy.model_prefetch.cleanup_prefetched_modules, ops)
        non_blocking = mm.device_supports_non_blocking(device)
        stream = comfy.ops.cast_modules_with_vbar(ops, None, device, None, non_blocking)
        _await(stream, device, stack)


def _fetch_offloaded(ops: Sequence[Any], device: torch.device, stack: ExitStack) -> dict[Any, Any]:
    """Without dynamic VRAM: for each offloaded layer, a likeness whose weights are uploaded."""
    ops = [op for op in ops if op.weight is not None and op.weight.device != device]
    if not ops:
        return {}
    stream, non_blocking = mm.get_offload_stream(device), mm.device_supports_non_blocking(device)

    def upload(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return mm.cast_to(tensor, None, device, non_blocking=non_blocking, stream=stream)

    uploaded = {
        op: SimpleNamespace(
            weight=upload(op.weight), weight_function=op.weight_function,
            bias=upload(op.bias), bias_function=op.bias_function,
        )
        for op in ops
    }  # fmt: skip
    _await(stream, device, stack)
    return uploaded


def _await(stream: Any, device: torch.device, stack: ExitStack) -> None:
    if stream is not None:
        mm.sync_stream(device, stream)
        # The stream may reuse this memory only once the block is done with it.
        stack.callback(stream.wait_stream, mm.current_stream(device))


def stored_dtype(op: Any) -> torch.dtype:
    dtype: torch.dtype = getattr(op, "weight_comfy_model_dtype", None) or op.weight.dtype
    return dtype


def compute_dtype(op: Any, dtype: torch.dtype) -> torch.dtype:
    """A layer that the model keeps in fp32 is also used in fp32."""
    return torch.float32 if op.weight is not None and stored_dtype(op) == torch.float32 else dtype


def _cast(op: Any, source: Any, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    if op.weight is None:
        return op.weight, op.bias
    dtype = compute_dtype(op, dtype)
    # Not `offloadable`: that would hand out one of two rotating buffers for each layer.
    weight, bias = comfy.ops.cast_bias_weight(source, dtype=dtype, device=device, bias_dtype=dtype)
    return weight, bias


def _home(slot: Slot) -> Tensor | None:
    """The tensor in which the host keeps this weight, if it does."""
    module: Any = slot.module
    if not _is_cast(slot) or not hasattr(module, "_v"):
        return slot.stored()
    return getattr(module, f"_v_{slot.name}") if module._v_signature is not None else None
