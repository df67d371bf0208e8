"""Tells rounding from a wrong result, in a network that magnifies rounding.

The trained SDXL encoder has values of 400,000 that its last block cancels. In bf16, eager's own
result for a small image is then up to a third off, so no fixed tolerance would do.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Forward = Callable[[Tensor], Tensor]

_ALLOWANCE = 2.0  # times eager's own error
# What mixes weights with features and wants them of one type. None writes to an argument, so
# the host's moving and patching of weights is left alone.
_WIDENED = {torch.conv2d, torch.conv3d, torch.cudnn_convolution, F.linear, F.group_norm}


def explains(fast: Forward, eager: Forward, probes: Iterable[Tensor]) -> bool:
    """Whether `fast` is about as near to the exact result as `eager` is."""
    ours, theirs = [], []
    for probe in probes:
        wanted = exact(eager, probe)
        ours.append((fast(probe) - wanted).abs().flatten())
        theirs.append((eager(probe) - wanted).abs().flatten())
    # Magnified rounding sits in few pixels. The median finds a small fault in all the others.
    return all(
        measure(torch.cat(ours)) <= _ALLOWANCE * measure(torch.cat(theirs)) < torch.inf
        for measure in (torch.linalg.vector_norm, torch.median)
    )


def exact(eager: Forward, x: Tensor) -> Tensor:
    """In fp64, since a GPU's fp32 convolutions round as fp16 does. The weights stay as they are."""
    with _Widening():
        return eager(x.double())


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _WIDENED:
            args, kwargs = map(_wide, args), {name: _wide(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _wide(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) else value
