"""Puts the large linear layers of a 16-bit model in 8 bits, with a scale for each row.

A block whose copy has no room is converted in each call, with the same result.
"""

import functools
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..base.errors import summary
from ..kernels.quantised import rounding
from ..torchutil import devices, toolchain
from .formats import Fp8, Int8, Weight

_LEAST_SIDE, _ALIGNMENT = 512, 16  # in smaller layers, quantising costs what the product saves
# These act on one row, so 8 bits save no time, and their error would reach every token alike.
_MODULATION = re.compile(r"mod|ada_?ln|norm", re.IGNORECASE)
_GROUPS = (256, 64, _ALIGNMENT)  # of channels that are rotated together; larger ones even out more


@functools.cache
def missing(device: torch.device, precision: str) -> str | None:
    """Why this device cannot multiply at that precision, if it cannot."""
    if precision == "int8" and device.type == "cpu":
        return toolchain.missing(device)
    if not devices.is_nvidia(device):
        return "it needs an NVIDIA GPU"
    return _missing_for_int8(device) if precision == "int8" else _missing_for_fp8(device)


def _missing_for_int8(device: torch.device) -> str | None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"its kernels need an RTX 30 series card or later, not the {devices.name(device)}"
    return toolchain.missing(device)


def _missing_for_fp8(device: torch.device) -> str | None:
    if torch.cuda.get_device_capability(device) < (8, 9):
        return f"the {devices.name(device)} has no fp8 units, which came with the RTX 40 series"
    if lack := toolchain.missing(device):
        return lack
    try:
        square = torch.ones(64, 64, dtype=torch.bfloat16, device=device)
        _in_fp8(square).linear(square, None)
    except RuntimeError as error:
        return f"this torch has no scaled fp8 product for this GPU ({summary(error)})"
    return None


def picks(
    block: nn.Module,
    slots: Sequence[tuple[nn.Module, str]],
    is_plain_linear: Callable[[nn.Module], bool],
) -> list[int]:
    """The positions of the weights that gain from 8 bits."""
    layers = {
        layer
        for path, layer in block.named_modules()
        if is_plain_linear(layer) and not _MODULATION.search(path)
    }
    return [
        index
        for index, (layer, name) in enumerate(slots)
        if layer in layers and name == "weight"
        if all(
            side >= _LEAST_SIDE and side % _ALIGNMENT == 0 for side in getattr(layer, name).shape
        )
    ]


def narrowed(weights: Sequence[Weight], picked: Sequence[int], precision: str) -> list[Weight]:
    narrow = _in_int8 if precision == "int8" else _in_fp8
    return [
        narrow(weight) if index in picked and isinstance(weight, Tensor) else weight
        for index, weight in enumerate(weights)
    ]


def _in_fp8(weight: Tensor) -> Fp8:
    """Scales are powers of two, so a checkpoint that was stored in fp8 keeps its values."""
    scales = rounding.row_scales(weight).log2_().ceil_().exp2_()
    data = torch.empty_like(weight, dtype=rounding.FP8, memory_format=torch.contiguous_format)
    return Fp8(tuple(weight.shape), weight.dtype, data.copy_(weight / scales), scales, rounded=True)


def _in_int8(weight: Tensor) -> Int8:
    """Rows are rotated as tokens will be, which spreads a token's few large channels over many."""
    group = next(size for size in _GROUPS if weight.shape[1] % size == 0)
    data, scales = rounding.int8_rows(rounding.Rows(weight), group)
    return Int8(tuple(weight.shape), weight.dtype, data, scales, group, rounded=True)
