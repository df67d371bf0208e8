"""Reads the weight of a linear layer that torchao, GGUF or bitsandbytes has quantised as a format.

A layout that has no format of ours, such as nf4, keeps its library's own product.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.quantised.gguf_blocks import BlockType
from ..torchutil.internals import CHANGES
from ..weights.formats import Fp8, Fp8ByCall, Gguf, Hosted, Int8, Packed
from .hooks import class_name

_GGUF = "diffusers.quantizers.gguf.utils"


def is_plain(weight: object) -> bool:
    return type(weight) in (Tensor, nn.Parameter)


def is_quantised(layer: nn.Module) -> bool:
    weight = layer.weight if isinstance(layer, nn.Linear) else None
    return weight is not None and not is_plain(weight)


def read(layer: Any, weight: Any) -> Packed:
    """`weight` is the layer's, or a copy of it in RAM."""
    shape = layer.out_features, layer.in_features
    dtype = getattr(layer, "compute_dtype", None) or weight.dtype
    with suppress(*CHANGES):  # another release of the library may have other fields
        if class_name(layer) == f"{_GGUF}.GGUFLinear":
            return _gguf(shape, dtype, _unwrapped(weight), layer.weight.quant_type)
        is_usual = type(layer).forward is nn.Linear.forward
        if is_usual and (reader := _TORCHAO.get(class_name(weight))):
            whole_rows = weight.block_size[-1] == layer.in_features
            if whole_rows and (found := reader(shape, weight)):
                return found
    return Hosted(shape, dtype, class_name(weight), multiply=lambda _, x, __: layer(x))


def parts_of(weight: Any) -> list[Tensor]:
    """The plain tensors that hold its values."""
    if hasattr(weight, "__tensor_flatten__"):
        names, _ = weight.__tensor_flatten__()
        return [part for name in names for part in parts_of(getattr(weight, name))]
    return [weight if is_plain(weight) else _unwrapped(weight)]


def _unwrapped(weight: Tensor) -> Tensor:
    return weight.as_subclass(Tensor)


def _gguf(shape: tuple[int, int], dtype: torch.dtype, data: Tensor, kind: Any) -> Packed:
    if kind.name in BlockType.__members__:
        return Gguf(shape, dtype, data.view(torch.uint8), BlockType[kind.name], torch.float16)

    def unpack(parts: Sequence[Tensor], wanted: torch.dtype) -> Tensor:
        gguf = sys.modules[_GGUF]
        dense: Tensor = gguf.dequantize_gguf_tensor(gguf.GGUFParameter(parts[0], quant_type=kind))
        return dense.to(wanted)

    return Hosted(shape, dtype, f"GGUF's {kind.name}", (data,), unpack=unpack)


def _int8(shape: tuple[int, int], weight: Any) -> Packed | None:
    inputs = weight.act_quant_kwargs
    if weight.act_pre_scale is not None or weight.act_quant_scale is not None:
        return None
    if inputs is not None:
        usual = _is_by_row(inputs.granularity) and inputs.mapping_type.name == "SYMMETRIC"
        if not usual or getattr(inputs, "reduce_range", False) or weight.scale.numel() == 1:
            return None
    return Int8(shape, weight.dtype, weight.qdata, weight.scale, 0, rounded=inputs is not None)


def _fp8(shape: tuple[int, int], weight: Any) -> Packed | None:
    inputs, data, has_one_scale = weight.act_quant_kwargs, weight.qdata, weight.scale.numel() == 1
    scale = weight.scale.reshape(()) if has_one_scale else weight.scale
    if inputs is None:
        return Fp8(shape, weight.dtype, data, scale, rounded=False)
    is_bounded = inputs.hp_value_lb is not None or inputs.hp_value_ub is not None
    if is_bounded or not inputs.float8_dtype == data.dtype == torch.float8_e4m3fn:
        return None
    if has_one_scale and type(inputs.granularity).__name__ == "PerTensor":
        return Fp8ByCall(shape, weight.dtype, data, scale, rounded=True)
    if not has_one_scale and _is_by_row(inputs.granularity):
        return Fp8(shape, weight.dtype, data, scale, rounded=True)
    return None


def _is_by_row(granularity: Any) -> bool:
    return type(granularity).__name__ == "PerRow" and getattr(granularity, "dim", -1) == -1


_TORCHAO: dict[str, Callable[[tuple[int, int], Any], Packed | None]] = {
    "torchao.quantization.Int8Tensor": _int8,
    "torchao.quantization.Float8Tensor": _fp8,
}
