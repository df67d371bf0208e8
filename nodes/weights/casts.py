"""The types and formats in which ComfyUI's layers use their weights, and how a slot gets them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from warmstart.host.weights import Slot
from warmstart.weights.formats import Dense, Weight

from ..comfyui.compat import Capability, Differs, capabilities, relying_on_internals
from . import formats, gguf, pinning, uploads
from .formats import FP8, Arithmetic
from .layers import CAST, is_comfy_op, is_packed


def held(slot: Slot, device: torch.device, dtype: torch.dtype) -> Weight | None:
    """The weight where the host keeps it, if that is on the device."""
    tensor = resident(slot)
    return None if tensor is None or tensor.device != device else as_weight(slot, tensor, dtype)


def as_weight(slot: Slot, tensor: Tensor, dtype: torch.dtype) -> Weight:
    """`tensor` has its LoRAs, and the type in which it is kept."""
    op, tensor = slot.module, gguf.unwrapped(tensor)
    if is_packed(op) and slot.name == "weight":
        return in_format(op, tensor, dtype)
    if is_packed(op) or is_cast_anew(slot, dtype):
        return tensor.to(compute_dtype(op, dtype))
    return tensor


def is_cast_anew(slot: Slot, dtype: torch.dtype) -> bool:
    """ComfyUI leaves a norm's weights in their file's type. `in_place` gives a copy of those."""
    if not is_cast(slot) or hasattr(slot.module, "_v"):
        return False
    weight = slot.stored()
    return weight.ndim == 1 and weight.dtype not in (compute_dtype(slot.module, dtype), *FP8)


def fill(ops: Sequence[Any], device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Has ComfyUI load and patch these layers' slots. Without a `dtype` nothing is cast."""
    uploads.fill(ops, device, partial(settings, dtype=dtype, keep_format=True))


def fill_empty(ops: Sequence[Any], device: torch.device, dtype: torch.dtype) -> None:
    """For layers whose slots have their pages. Raises `Unsupported`."""
    if ops:
        capabilities.confirm(Capability.PINNING, partial(_try_slot, ops[0], device, dtype))
        capabilities.require(Capability.PINNING)
        fill([op for op in ops if not pinning.is_filled(op)], device, dtype)


def in_format(op: Any, tensor: Tensor, dtype: torch.dtype) -> Weight:
    if not gguf.is_layer(op):
        return formats.read(op, tensor, dtype)
    if gguf.is_packed(op.weight):
        return gguf.read(op, tensor, dtype)
    return Dense(tuple(tensor.shape), dtype, tensor)


def is_cast(slot: Slot) -> bool:
    return slot.name in CAST and is_comfy_op(slot.module)


def ops_of(slots: Sequence[Slot]) -> list[Any]:
    return list({slot.module: None for slot in slots if is_cast(slot)})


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


def settings(op: Any, dtype: torch.dtype | None, keep_format: bool = False) -> dict[str, Any]:
    dtype = compute_dtype(op, dtype or stored_dtype(op))
    if is_packed(op) and not gguf.is_layer(op):
        rounds = formats.arithmetic_of(op, dtype) is not Arithmetic.UNPACKED
        return formats.cast_settings(op, dtype, keep_format=keep_format or rounds)
    return {"dtype": dtype, "bias_dtype": dtype}


def resident(slot: Slot) -> Tensor | None:
    """The tensor in which the host keeps this weight, if it does."""
    module: Any = slot.module
    if not is_cast(slot) or not hasattr(module, "_v"):
        return slot.stored()
    return getattr(module, f"_v_{slot.name}") if module._v_signature is not None else None


@contextmanager
def borrowing() -> Iterator[None]:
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
        in_fp32 = partial(settings, dtype=x.dtype)
        weight, bias = uploads.cast([layer], cpu, in_fp32, stack, dynamic=False)[layer]
        if not torch.equal(x @ weight.T + bias, layer.forward(x)):
            raise Differs("a layer computes with other weights than it lends")


def _try_slot(op: Any, device: torch.device, dtype: torch.dtype) -> None:
    """What we take for a layer's slot must be what ComfyUI's public cast hands out."""
    fill([op], device, dtype)
    if (found := resident(Slot(op, "weight"))) is None:
        raise Differs("a pinned layer has no weight in its slot")
    weight, bias, offload = comfy.ops.cast_bias_weight(
        op, dtype=found.dtype, device=device, offloadable=True
    )
    comfy.ops.uncast_bias_weight(op, weight, bias, offload)
    if not weight.data_ptr() == found.data_ptr() == op._v[1] or not pinning.is_filled(op):
        raise Differs("a pinned layer's weight is not in its slot")
