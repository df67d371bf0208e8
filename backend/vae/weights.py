"""The weights of one call, in the form that each operation wants."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..host import Host
from ..host.weights import Slot
from ..weights.formats import tensors_of
from .stages import Norm

Form = Callable[[Tensor], Tensor]
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


@contextmanager
def borrowed(host: Host, slots: Sequence[Slot], dtype: torch.dtype) -> Iterator["Weights"]:
    """Once for the whole call. To borrow for each layer takes as long as a small image does."""
    with host.weights.lend(slots) as lent:
        yield Weights(dict(zip(slots, tensors_of(lent), strict=True)), dtype)


class Weights:
    """Each is repacked when its stage comes, so nothing stays in VRAM between calls."""

    def __init__(self, lent: dict[Slot, Tensor], dtype: torch.dtype) -> None:
        self._dtype, self._lent = dtype, lent
        self._packed: dict[Hashable, Tensor] = {}
        vectors = {s: t.flatten() for s, t in lent.items() if t.shape[:1] == (t.numel(),)}
        # Odd lengths go last, so that the others stay aligned.
        order = sorted(vectors, key=lambda slot: len(vectors[slot]) % 4)
        joined = torch.cat([vectors[slot] for slot in order])
        wide = joined.to(torch.promote_types(dtype, torch.float32))
        self._vectors = dict(zip(order, wide.split([len(vectors[s]) for s in order]), strict=True))

    def drop_packed(self) -> None:
        self._packed = {}

    def of_convolution(
        self, layer: nn.Module, form: Form | None = None, *, again: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The weight with its input channels innermost, and the bias in fp32."""
        if (packed := self._packed.pop((layer, form), None)) is None:
            weight = self._lent[Slot(layer, "weight")]
            weight = weight if form is None else form(weight)
            layout = _LAYOUTS.get(weight.ndim, torch.contiguous_format)
            packed = weight.to(self._dtype).contiguous(memory_format=layout)
        if again:
            self._packed[layer, form] = packed
        return packed, self._vectors[Slot(layer, "bias")]

    def of_norm(self, norm: Norm) -> list[Tensor]:
        return [self._vectors[Slot(norm.layer, name)] for name in norm.weights]
