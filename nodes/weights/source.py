"""Borrows weights from ComfyUI as its own layers would get them, LoRAs merged in.

Under dynamic VRAM `module.weight` is the unpatched weight, on the CPU. The one in use lives in the
module's slot `_v` in the model's address range (the vbar), whose pages can be evicted at any time.
"""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from warmstart.host import Host
from warmstart.host.weights import Slot, WeightSource
from warmstart.ops.context import HostLinear
from warmstart.weights.formats import Dense, Weight

from ..comfyui.compat import Capability, Differs, capabilities, relying_on_internals
from . import formats, gguf, pinning, uploads
from .formats import FP8, Arithmetic
from .layers import CAST, is_comfy_op, is_packed


class ComfyWeights(WeightSource):
    def __init__(self, patcher: Any, host: Host) -> None:
        self._host, self._device = weakref.proxy(host), host.device
        self._retry, self._dynamic = pinning.PinRetry(), bool(patcher.is_dynamic())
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
            return not any(map(uploads.has_functions, _ops(slots)))

    def in_place(self, slots: Sequence[Slot]) -> list[Any] | None:
        """Call it inside `hold`. None if eager makes one of these weights anew for each call."""
        device, dtype = self._device, self._dtype
        with _borrowing():
            ops = _ops(slots)
            if any(map(uploads.has_functions, ops)):
                return None
            if slotted := [op for op in ops if hasattr(op, "_v")]:
                trial = partial(_try_home, slotted[0], device, dtype)
                capabilities.confirm(Capability.PINNING, trial)
                capabilities.require(Capability.PINNING)
                fill([op for op in slotted if not pinning.is_filled(op)], device, dtype)
            weights = [_held(slot, device, dtype) for slot in slots]
        return None if any(weight is None for weight in weights) else weights

    @contextmanager
    def lend(self, slots: Sequence[Slot]) -> Iterator[list[Weight]]:
        device, dtype = self._device, self._dtype
        with ExitStack() as stack:
            with _borrowing():
                ops = _ops(slots)
                own = _left_to_themselves(ops, dtype)
                settings = partial(_settings, dtype=dtype)
                rest = [op for op in ops if op not in own]
                cast = uploads.cast(rest, device, settings, stack, dynamic=self._dynamic)
                weights = [_lent(slot, cast, device, dtype) for slot in slots]
            yield weights

    def origins(self, slot: Slot) -> list[Tensor]:
        """ComfyUI reads a slotted layer's weight only to fill the slot, which ends the epoch."""
        if _is_cast(slot) and hasattr(slot.module, "_v"):
            return []
        return formats.parts_of(gguf.unwrapped(slot.stored()))

    def moves_between_runs(self, slot: Slot, tensor: Tensor) -> bool:
        """Under dynamic VRAM, each load makes anew all that has no place in a slot."""
        op: Any = slot.module
        if self._dynamic:
            return not hasattr(op, "_v") or not 0 <= tensor.data_ptr() - op._v[1] < op._v[2]
        if is_packed(op):  # its scales are small, and a LoRA beside it is ours
            return tensor.data_ptr() != slot.stored().data_ptr()
        return _is_cast_anew(slot, self._dtype)

    def int8_linear(self) -> HostLinear | None:
        return formats.int8_linear if hasattr(torch.ops.comfy_kitchen, "int8_linear") else None


def _held(slot: Slot, device: torch.device, dtype: torch.dtype) -> Weight | None:
    op, tensor = slot.module, gguf.unwrapped(_home(slot))
    if tensor is None or tensor.device != device:
        return None
    if is_packed(op) and slot.name == "weight":
        return _in_format(op, tensor, dtype)
    if is_packed(op) or _is_cast_anew(slot, dtype):
        return tensor.to(compute_dtype(op, dtype))
    # A convolution of ComfyUI-GGUF's is never rewritten, so its twin casts it in each call.
    any_type = not _is_cast(slot) or gguf.is_layer(op)
    return tensor if any_type or tensor.dtype in (compute_dtype(op, dtype), *FP8) else None


def _is_cast_anew(slot: Slot, dtype: torch.dtype) -> bool:
    """ComfyUI leaves a norm's weights in their file's type. `in_place` gives a copy of those."""
    if not _is_cast(slot) or hasattr(slot.module, "_v"):
        return False
    weight = slot.stored()
    return weight.ndim == 1 and weight.dtype not in (compute_dtype(slot.module, dtype), *FP8)


def fill(ops: Sequence[Any], device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Has ComfyUI load and patch these layers' slots. Without a `dtype` nothing is cast."""
    uploads.fill(ops, device, partial(_settings, dtype=dtype, keep_format=True))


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
    if not _is_cast(slot):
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
    home = _home(slot) if just_merged and hasattr(op, "_v") else None
    return _in_format(op, tensor if home is None else home, dtype)


def _in_format(op: Any, tensor: Tensor, dtype: torch.dtype) -> Weight:
    if not gguf.is_layer(op):
        return formats.read(op, tensor, dtype)
    if gguf.is_packed(op.weight):
        return gguf.read(op, tensor, dtype)
    return Dense(tuple(tensor.shape), dtype, tensor)


def _is_cast(slot: Slot) -> bool:
    return slot.name in CAST and is_comfy_op(slot.module)


def _ops(slots: Sequence[Slot]) -> list[Any]:
    return list({slot.module: None for slot in slots if _is_cast(slot)})


def bytes_in_ram(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies, for comparing bit for bit. It waits for the device."""
    parts = (part.contiguous() for tensor in tensors for part in formats.parts_of(tensor))
    return [part.flatten().view(torch.uint8).to("cpu", copy=True) for part in parts]


def stored_dtype(op: Any) -> torch.dtype:
    dtype: torch.dtype = getattr(op, "weight_comfy_model_dtype", None) or op.weight.dtype
    return dtype


def compute_dtype(op: Any, dtype: torch.dtype) -> torch.dtype:
    """A layer that the model keeps in fp32 is also used in fp32."""
    kept = op.weight is not None and not formats.is_quantised(op.weight)
    return torch.float32 if kept and stored_dtype(op) == torch.float32 else dtype


def _settings(op: Any, dtype: torch.dtype | None, keep_format: bool = False) -> dict[str, Any]:
    dtype = compute_dtype(op, dtype or stored_dtype(op))
    if is_packed(op) and not gguf.is_layer(op):
        rounds = formats.arithmetic_of(op, dtype) is not Arithmetic.UNPACKED
        return formats.cast_settings(op, dtype, keep_format=keep_format or rounds)
    return {"dtype": dtype, "bias_dtype": dtype}


def _home(slot: Slot) -> Tensor | None:
    """The tensor in which the host keeps this weight, if it does."""
    module: Any = slot.module
    if not _is_cast(slot) or not hasattr(module, "_v"):
        return slot.stored()
    return getattr(module, f"_v_{slot.name}") if module._v_signature is not None else None


@contextmanager
def _borrowing() -> Iterator[None]:
    if not capabilities.is_confirmed(Capability.BORROWING):
        capabilities.confirm(Capability.BORROWING, _try_borrowing)
        capabilities.require(Capability.BORROWING)
    with relying_on_internals():
        yield


def _try_borrowing() -> None:
    """A small layer of ComfyUI's, with a cast and a patch, must compute with what we are lent."""
    cpu = torch.device("cpu")
    layer = comfy.ops.manual_cast.Linear(2, 2, device=cpu, dtype=torch.float16)
    x = torch.tensor([[1, 2], [3, 5]], dtype=torch.float32, device=cpu)
    layer.weight, layer.bias = (torch.nn.Parameter(t.half(), False) for t in (x, x[0]))
    layer.weight_function = [torch.neg]
    with ExitStack() as stack:
        settings = partial(_settings, dtype=x.dtype)
        weight, bias = uploads.cast([layer], cpu, settings, stack, dynamic=False)[layer]
        if not torch.equal(x @ weight.T + bias, layer.forward(x)):
            raise Differs("a layer computes with other weights than it lends")


def _try_home(op: Any, device: torch.device, dtype: torch.dtype) -> None:
    """What we take for a layer's slot must be what ComfyUI's public cast hands out."""
    fill([op], device, dtype)
    if (home := _home(Slot(op, "weight"))) is None:
        raise Differs("a pinned layer has no weight in its slot")
    weight, bias, loan = comfy.ops.cast_bias_weight(
        op, dtype=home.dtype, device=device, offloadable=True
    )
    comfy.ops.uncast_bias_weight(op, weight, bias, loan)
    if not weight.data_ptr() == home.data_ptr() == op._v[1] or not pinning.is_filled(op):
        raise Differs("a pinned layer's weight is not in its slot")
