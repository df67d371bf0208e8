"""The weights of one call, in the form that each operation wants."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..host import Host
from ..host.weights import Slot
from ..weights.formats import tensors_of
from .features import Norm

Form = Callable[[Tensor], Tensor]


@contextmanager
def borrowed(host: Host, slots: Sequence[Slot], dtype: torch.dtype) -> Iterator["Weights"]:
    """One loan for the whole call. A loan for each layer takes as long as a small image does."""
    with host.weights.lend(slots) as lent:
        tensors = tensors_of(lent)
        yield Weights(dict(zip(slots, tensors, strict=True)), dtype)


class Weights:
    def __init__(self, lent: dict[Slot, Tensor], dtype: torch.dtype) -> None:
        self._dtype, self._lent = dtype, lent
        self._packed: dict[Hashable, Tensor] = {}
        vectors = {s: t.flatten() for s, t in lent.items() if t.shape[:1] == (t.numel(),)}
        # Odd lengths go last, so that the others stay aligned.
        order = sorted(vectors, key=lambda slot: len(vectors[slot]) % 4)
        joined = torch.cat([vectors[slot] for slot in order])
        wide = joined.to(torch.promote_types(dtype, torch.float32))
        self._vectors = dict(zip(order, wide.split([len(vectors[s]) for s in order]), strict=True))

    def forget(self) -> None:
        self._packed = {}

    def of_convolution(self, layer: nn.Module, form: Form | None = None) -> tuple[Tensor, Tensor]:
        """The weight with its input channels innermost, and the bias in fp32."""
        if (packed := self._packed.get((layer, form))) is None:
            weight = self._lent[Slot(layer, "weight")]
            weight = weight if form is None else form(weight)
            layout = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
            packed = weight.to(self._dtype).contiguous(memory_format=layout)
            self._packed[layer, form] = packed
        return packed, self._vectors[Slot(layer, "bias")]

    def of_norm(self, norm: Norm) -> list[Tensor]:
        return [self._vectors[Slot(norm.layer, name)] for name in norm.weights]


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


def one_sided(weight: Tensor) -> Tensor:
    """A 4x4 kernel that ignores the near edges' padding, so no padded copy of a map is needed."""
    return F.pad(weight, (1, 0, 1, 0))
