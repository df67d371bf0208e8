"""Knows which of the host's weights each unit's copies were made from, and when those change."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..torchutil.writes import TensorWatch


class Origins:
    """One plan's. It refers to weights, so it must not outlive that plan."""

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
