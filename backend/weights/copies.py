"""Our optional copies of weights, and what each was made from."""

import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..torchutil.modules import copy_all
from ..torchutil.writes import TensorWatch
from .formats import Weight


class WeightCopies:
    """Repacked, cast or in 8 bits for speed, or kept at one address for replays.

    The buffers outlive a run. Their contents do not: each new epoch overwrites them.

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

    def missing_bytes(self, tensors: Sequence[tuple[Hashable, Tensor, torch.dtype]]) -> int:
        missing = (it for it in tensors if not self._fits(*it))
        return sum(tensor.numel() * dtype.itemsize for _, tensor, dtype in missing)

    def copy(self, place: Hashable, source: Tensor, dtype: torch.dtype) -> Tensor:
        """The buffer for this place in the model, channels-last if 4D. `fill` fills it."""
        if not self._fits(place, source, dtype):
            layout = torch.channels_last if source.ndim == 4 else torch.contiguous_format
            with torch.inference_mode(False):  # the next run may be outside inference mode
                self._buffers[place] = torch.empty(
                    source.shape, dtype=dtype, device=source.device, memory_format=layout
                )
        self._used.add(place)
        self._pending.append((self._buffers[place], source))
        return self._buffers[place]

    def copy_at_once(self, number: int, sources: Sequence[Tensor]) -> list[Tensor]:
        """So that the sources need not last until the next `fill`."""
        copies = [self.copy((number, index), it, it.dtype) for index, it in enumerate(sources)]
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
            for kind in set(map(_kind, pending)):
                copy_all([pair for pair in pending if _kind(pair) == kind])

    def release(self) -> None:
        self._buffers, self._pending, self._used, self.groups = {}, [], set(), {}

    def _fits(self, place: Hashable, source: Tensor, dtype: torch.dtype) -> bool:
        have = self._buffers.get(place)
        kind = (source.shape, dtype, source.device)
        return have is not None and (have.shape, have.dtype, have.device) == kind


def _kind(pair: tuple[Tensor, Tensor]) -> Hashable:
    target, source = pair
    return target.ndim == 4, target.dtype, source.dtype


def gains_from_repacking(weight: Tensor) -> bool:
    return weight.ndim == 4 and not weight.is_contiguous(memory_format=torch.channels_last)


class PristineWeights:
    """Weights as they are without any LoRA, from which a switch starts afresh.

    A copy is valid for as long as the layer still has the `sources` that it was loaded from.
    """

    def __init__(self) -> None:
        self._layers: dict[str, tuple[list[weakref.ref[Tensor]], list[Tensor]]] = {}
        self.bytes = 0

    def find(self, layer: str, sources: Sequence[Tensor]) -> list[Tensor] | None:
        known, copies = self._layers.get(layer, ([], None))
        same = [id(source()) for source in known] == list(map(id, sources))
        return copies if same else None

    def keep(self, layer: str, sources: Sequence[Tensor], loaded: Sequence[Tensor]) -> None:
        copies = [tensor.clone() for tensor in loaded]
        _, replaced = self._layers.get(layer, ([], []))
        self._layers[layer] = [weakref.ref(source) for source in sources], copies
        self.bytes += sum(t.nbytes for t in copies) - sum(t.nbytes for t in replaced)

    def release(self) -> None:
        self._layers, self.bytes = {}, 0


class Origins:
    """Which of the host's weights each unit's copies were made from, and whether those changed.

    It refers to weights, so it must not outlive its plan.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copied: dict[Hashable, Sequence[Tensor]] = {}
        self._watches: dict[Hashable, TensorWatch] = {}
        self._all: TensorWatch | None = None

    def watch(self, unit: Hashable, copied: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        """Call it before the copies are filled. Of `others`, the unit knows only the addresses."""
        self._copied[unit], self._all = copied, None
        self._watches[unit] = TensorWatch(writes=copied, moves=[*copied, *others])

    def changed_for(self, unit: Hashable) -> bool:
        return self._watches[unit].changed()

    def changed(self) -> bool:
        """For any unit. What moves on the device is left to the plan, which notices that anyway."""
        if self._all is None:  # one watch over everything is far quicker than one for each unit
            copied = [tensor for tensors in self._copied.values() for tensor in tensors]
            away = [tensor for tensor in copied if tensor.device != self._device]
            fresh = TensorWatch(writes=copied, moves=away)
            if any(watch.changed() for watch in self._watches.values()):
                return True
            self._all = fresh
        return self._all.changed()
