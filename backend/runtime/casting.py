"""Binds weights that the host keeps in one type and uses in another."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..host import Host
from ..host.weights import Slot
from ..model.structure import Structure
from ..weights.formats import Patched, Weight
from .blocks import BoundWeights


class _CastInEachCall(BoundWeights):
    def __init__(
        self, structure: Structure, given: Sequence[Weight], types: Sequence[torch.dtype | None]
    ) -> None:
        super().__init__(structure, given)
        self.narrow, self._types = True, types

    def widened(self, dtype: torch.dtype | None) -> BoundWeights:
        pairs = zip(self.given, self._types, strict=True)
        cast = [_cast(weight, kind) if kind else weight for weight, kind in pairs]
        return BoundWeights(self._structure, cast).widened(dtype)


def _cast(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if isinstance(weight, Tensor) else weight.dequantize(dtype)


def pending_cast(host: Host, slot: Slot, weight: Weight) -> torch.dtype | None:
    """The type that it must still be given. Plain fp8 is left to `BoundWeights.widened`."""
    if isinstance(weight, Patched) and isinstance(weight.base, Tensor):
        return weight.dtype
    if not isinstance(weight, Tensor) or weight.itemsize == 1:
        return None
    used = host.weights.used_as(slot)
    return None if used == weight.dtype else used


def bind(
    host: Host, structure: Structure, weights: Sequence[Weight], derived: Tensor | None = None
) -> BoundWeights:
    types = [pending_cast(host, *pair) for pair in zip(structure.slots, weights, strict=True)]
    if any(types):
        return _CastInEachCall(structure, weights, types)
    return BoundWeights(structure, weights, derived)
