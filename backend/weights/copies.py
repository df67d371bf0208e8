"""Optional copies of weights: repacked or in fp8 for speed, or kept at one address for replays."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..torchutil.modules import copy_all
from .formats import Weight


class WeightCopies:
    """The buffers outlive a run. Their contents do not: each new epoch overwrites them.

    So a graph that reads them survives a change of LoRA.
    """

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._used: set[Hashable] = set()
        #: Where the copies replace the host's weights: by a unit's number, its weights and the
        #: tensor that is derived from them.
        self.groups: dict[int, tuple[Sequence[Weight], Tensor | None]] = {}

    @property
    def bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def missing_bytes(self, tensors: Sequence[tuple[Hashable, Tensor]]) -> int:
        return sum(tensor.nbytes for place, tensor in tensors if not self._fits(place, tensor))

    def copy(self, place: Hashable, source: Tensor) -> Tensor:
        """The buffer for this place in the model, channels-last if 4D. `fill` fills it."""
        if not self._fits(place, source):
            layout = torch.channels_last if source.ndim == 4 else torch.contiguous_format
            with torch.inference_mode(False):  # the next run may be outside inference mode
                self._buffers[place] = torch.empty(
                    source.shape, dtype=source.dtype, device=source.device, memory_format=layout
                )
        self._used.add(place)
        self._pending.append((self._buffers[place], source))
        return self._buffers[place]

    def copy_at_once(self, number: int, sources: Sequence[Tensor]) -> list[Tensor]:
        """So that the sources need not last until the next `fill`."""
        copies = [self.copy((number, index), source) for index, source in enumerate(sources)]
        self.fill()
        return copies

    def commit(self) -> None:
        """Buffers that were not asked for since the last commit go."""
        self._buffers = {place: self._buffers[place] for place in self._used}
        self._used = set()

    def fill(self) -> None:
        pending, self._pending = self._pending, []
        with torch.no_grad():
            # Only copies of one type and layout share a launch.
            for kind in {(target.ndim == 4, target.dtype) for target, _ in pending}:
                copy_all([(t, source) for t, source in pending if (t.ndim == 4, t.dtype) == kind])

    def release(self) -> None:
        self._buffers, self._pending, self._used, self.groups = {}, [], set(), {}

    def _fits(self, place: Hashable, source: Tensor) -> bool:
        have = self._buffers.get(place)
        kind = (source.shape, source.dtype, source.device)
        return have is not None and (have.shape, have.dtype, have.device) == kind


def gains_from_repacking(weight: Tensor) -> bool:
    return weight.ndim == 4 and not weight.is_contiguous(memory_format=torch.channels_last)
