"""Weights in fp8, with a scale for each output channel.

A block's weights then come as a longer list: one for each slot, followed by the scales of those
that are fp8.
"""

import functools
import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from . import devices, toolchain
from .compiler import products
from .errors import summary
from .fusion.operators import DEQUANTISE
from .host import Slot
from .kernels import reference

_LEAST_SIDE, _ALIGNMENT = 512, 16  # in smaller layers, quantising costs what the product saves
# These act on one row, so fp8 saves no time, and their error would reach every token alike.
_MODULATION = re.compile(r"mod|ada_?ln|norm", re.IGNORECASE)


@functools.cache
def missing(device: torch.device) -> str | None:
    """Why this device cannot multiply in fp8, if it cannot."""
    if device.type != "cuda" or torch.version.cuda is None:
        return "it needs an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 9):
        return f"the {devices.name(device)} has no fp8 units, which came with the RTX 40 series"
    if lack := toolchain.missing(device):
        return lack
    try:
        square = _quantised(torch.ones(64, 64, device=device))
        products.scaled_linear(*square, *square, None)
    except RuntimeError as error:
        return f"this torch has no scaled fp8 product for this GPU ({summary(error)})"
    return None


def picks(block: nn.Module, slots: Sequence[Slot]) -> list[int]:
    """The positions of the weights that gain from fp8."""
    layers = {
        layer
        for path, layer in block.named_modules()
        if isinstance(layer, nn.Linear) and not _MODULATION.search(path)
    }
    return [
        index
        for index, slot in enumerate(slots)
        if slot.module in layers and slot.name == "weight"
        if all(side >= _LEAST_SIDE and side % _ALIGNMENT == 0 for side in slot.stored().shape)
    ]


def narrowed(weights: Sequence[Tensor], picked: Sequence[int]) -> list[Tensor]:
    result = list(weights)
    for index in picked:
        result[index], scales = _quantised(weights[index])
        result.append(scales)
    return result


def is_scaled(weights: Sequence[Tensor], slots: int) -> bool:
    """Whether these are `narrowed`. A file's own fp8 weights have no scales."""
    return len(weights) > slots


def restored(weights: Sequence[Tensor], slots: int, dtype: torch.dtype | None) -> list[Tensor]:
    """One for each slot. In a trace, a linear layer then finds the fp8 form behind its weight."""
    if not is_scaled(weights, slots):
        return list(weights)
    scales, wide = iter(weights[slots:]), dtype or torch.bfloat16
    return [
        DEQUANTISE(weight, next(scales), wide) if weight.dtype == reference.FP8 else weight
        for weight in weights[:slots]
    ]


def _quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Scales are powers of two, so a checkpoint that was stored in fp8 keeps its values."""
    scales = reference.row_scales(weight).log2_().ceil_().exp2_()
    out = torch.empty_like(weight, dtype=reference.FP8, memory_format=torch.contiguous_format)
    return out.copy_(weight / scales), scales
