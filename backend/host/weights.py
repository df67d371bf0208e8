"""How the host lends a model's weights, with its LoRAs merged in.

An epoch is a stretch of time in which the weights keep their values and their places. It ends
with an eviction, a LoRA or a hook.
"""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..ops.context import HostLinear
from ..weights.formats import Weight


class Slot(NamedTuple):
    """Where a weight lives: a parameter, a buffer or a tensor attribute."""

    module: nn.Module
    name: str

    def stored(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.name)
        return tensor


class StreamedLayer(Protocol):
    """Weights that do not stay in VRAM. Each method is given a `place` of `size` bytes there."""

    size: int

    def upload(self, place: Tensor) -> bool:
        """Queues a copy of its final bytes on the current stream. False if RAM has none."""

    def make(self, place: Tensor) -> None:
        """Has the host work them out there, for the current stream. Nothing else uses `place`."""

    def keep(self, place: Tensor) -> None:
        """Queues a copy of what `make` left there to RAM, if there is room for it."""


class Division(Protocol):
    """One block's weights: those that stay in VRAM for now, and those that are streamed."""

    @property
    def streamed(self) -> Sequence[StreamedLayer]: ...

    def pin(self) -> bool:
        """Keeps those that stay in place until `unpin`. False if the division no longer holds."""

    def unpin(self) -> None: ...

    def weights(self, places: Sequence[Tensor]) -> Sequence[Weight] | None:
        """Call it while pinned, with the `places` filled. They serve whenever both hold again."""


class WeightSource:
    def hold(self) -> AbstractContextManager[Hashable | None]:
        """Keep all weights in place for a step. Yields their epoch, or None if they do not fit."""
        return nullcontext(0)

    def epoch(self) -> Hashable:
        """For copies that replace the weights: it changes with their values, not their places."""
        return 0

    def is_steady(self, slots: Sequence[Slot]) -> bool:
        """Whether `lend` gives the same values throughout that epoch."""
        return True

    def is_moved_in_steps(self, slot: Slot) -> bool:
        """Whether the host's hooks give it other memory all the time. It is then only lent."""
        return False

    def streaming(self) -> AbstractContextManager[None]:
        """If the host can, it takes the weights out of VRAM, and `lend` leaves none there."""
        return nullcontext()

    def in_place(self, slots: Sequence[Slot]) -> Sequence[Weight] | None:
        """The weights, if they stay valid and current for as long as the epoch lasts."""
        return [slot.stored() for slot in slots]

    def lend(self, slots: Sequence[Slot]) -> AbstractContextManager[Sequence[Weight]]:
        """The weights as eager would compute with them, on the device, for one call."""
        return nullcontext([slot.stored() for slot in slots])

    def streamed_step(self, blocks: Iterable[Sequence[Slot]]) -> AbstractContextManager[None]:
        """Around a step in which the engine, and not the model, uploads these blocks' weights."""
        return nullcontext()

    def divide(self, slots: Sequence[Slot]) -> Division | None:
        """None if they can only be lent. It may reuse RAM, so no upload may be under way."""
        return None

    def used_as(self, slot: Slot) -> torch.dtype | None:
        """The type to which its layer casts a plain weight in each call, if it does."""
        return None

    def origins(self, slot: Slot) -> Sequence[Tensor]:
        """The plain tensors through which other code can change this weight within an epoch."""
        return [slot.stored()]

    def is_current(self, slots: Sequence[Slot]) -> bool:
        """In the middle of a step: whether the copies that the host made for them still hold."""
        return True

    def moves_between_runs(self, slot: Slot, tensor: Tensor) -> bool:
        """Of a tensor that `in_place` gave. Also true if it is a copy, made for this run."""
        return False

    def int8_linear(self) -> HostLinear | None:
        """The host's own operator for int8 weights, against which ours is measured."""
        return None
