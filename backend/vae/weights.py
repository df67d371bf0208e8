"""Borrows a layer's weights from the host, in the form that an operation wants."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..host import Host, Slot
from .features import Norm

Form = Callable[[Tensor], Tensor]


class Weights:
    """Private copies, since a host may reuse the memory of a loan. They last one call at most."""

    def __init__(self, host: Host, dtype: torch.dtype) -> None:
        self._host, self._dtype = host, dtype
        self._wide = torch.promote_types(dtype, torch.float32)
        self._known: dict[Hashable, Any] = {}

    def forget(self) -> None:
        self._known = {}

    def of_convolution(self, layer: nn.Module, form: Form | None = None) -> tuple[Tensor, Tensor]:
        """The weight with its input channels innermost, and the bias in fp32."""
        if (layer, form) not in self._known:
            with self._host.lend([Slot(layer, "weight"), Slot(layer, "bias")]) as (weight, bias):
                weight = (weight if form is None else form(weight)).movedim(1, -1)
                packed = weight.to(self._dtype, memory_format=torch.contiguous_format, copy=True)
                self._known[layer, form] = packed.movedim(-1, 1), bias.to(self._wide, copy=True)
        found: tuple[Tensor, Tensor] = self._known[layer, form]
        return found

    def of_norm(self, norm: Norm) -> list[Tensor]:
        if norm not in self._known:
            with self._host.lend([Slot(norm.layer, name) for name in norm.weights]) as tensors:
                self._known[norm] = [t.flatten().to(self._wide, copy=True) for t in tensors]
        found: list[Tensor] = self._known[norm]
        return found


def as_matrix(weight: Tensor) -> Tensor:
    return weight.flatten(1)


def last_frame(weight: Tensor) -> Tensor:
    """All of a causal convolution that acts on a first frame, which has only zeros before it."""
    return weight[:, :, -1]


def aligned(channels: int) -> int:
    """cuDNN's fast kernels take channels in sixteens."""
    return -(-channels // 16) * 16


def side_by_side(weight: Tensor) -> Tensor:
    """A 3D convolution as a 2D one, over its frames in a row along the channels."""
    padding = aligned(weight.shape[1]) - weight.shape[1]
    weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, padding)) if padding else weight
    return weight.transpose(1, 2).flatten(1, 2)


def transposed(weight: Tensor) -> Tensor:
    """Doubling pixels and a 3x3 convolution, as one transposed 4x4 one with 4/9 of the work."""
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    return F.avg_pool2d(wide.flip(2, 3), 2, 1, 1, divisor_override=1).transpose(0, 1)


def one_sided(weight: Tensor) -> Tensor:
    """A 4x4 kernel that ignores the near edges' padding, so no padded copy of a map is needed."""
    return F.pad(weight, (1, 0, 1, 0))
