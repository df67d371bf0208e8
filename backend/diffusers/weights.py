"""Lends a model's weights: in their formats, cast or uploaded as their hooks would, with LoRAs."""

import functools
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from ..base.errors import Unsupported
from ..host.weights import Slot, WeightSource
from ..weights.formats import Weight, rebuilt, tensors_of
from . import formats, hooks
from .lora import MergedLoras

_BLOCKS_IN_VRAM = 2  # of those that are offloaded by layer: one computes, and the next arrives


class DiffusersWeights(WeightSource):
    def __init__(self, device: torch.device, loras: MergedLoras, *, offloaded: bool) -> None:
        """If the model is `offloaded`, hooks above a block may move its weights."""
        self.device, self._loras, self._offloaded = device, loras, offloaded
        self._ends: deque[torch.Event] = deque()  # of the latest calls that had uploads

    def hold(self) -> AbstractContextManager[Hashable | None]:
        return nullcontext(self.epoch())

    def epoch(self) -> Hashable:
        return self._loras.epoch

    def is_moved_in_steps(self, slot: Slot) -> bool:
        return self._offloaded or hooks.moves_weights(slot.module)

    def is_steady(self, slots: Sequence[Slot]) -> bool:
        """No copy is kept of weights that the user wants out of VRAM, or narrow."""
        return not any(map(self.is_moved_in_steps, slots))

    def in_place(self, slots: Sequence[Slot]) -> list[Weight] | None:
        if not self.is_steady(slots):
            return None
        kept = [(slot, self._loras.kept_weight(slot)) for slot in slots]
        ready = [_in_format(s, w) for s, w in kept if w is not None and w.device == self.device]
        return ready if len(ready) == len(slots) else None

    @contextmanager
    def lend(self, slots: Sequence[Slot]) -> Iterator[list[Weight]]:
        sources = [hooks.offloaded_source(slot.module, slot.stored()) for slot in slots]
        pairs = list(zip(slots, sources, strict=True))
        if any(source is None and slot.stored().device != self.device for slot, source in pairs):
            raise Unsupported("its weights are offloaded")
        weights = [
            _in_format(slot, self._loras.weight(slot) if source is None else source)
            for slot, source in pairs
        ]
        is_away = any(source is not None for source in sources)
        with self._uploaded(weights) if is_away else nullcontext(weights) as here:
            yield list(map(_cast, slots, here))

    def origins(self, slot: Slot) -> list[Tensor]:
        return [] if self._loras.has_copy(slot) else formats.parts_of(slot.stored())

    def is_current(self, slots: Sequence[Slot]) -> bool:
        return self._loras.is_current(slots)

    @contextmanager
    def _uploaded(self, weights: list[Weight]) -> Iterator[list[Weight]]:
        """Python runs ahead of the GPU, so these copies overlap the block before."""
        if self.device.type == "cpu":
            yield rebuilt(weights, [tensor.to(self.device) for tensor in tensors_of(weights)])
            return
        if len(self._ends) == _BLOCKS_IN_VRAM:
            self._ends.popleft().synchronize()
        own, side = torch.accelerator.current_stream(self.device), _upload_stream(self.device)
        with side:
            copies = [tensor.to(self.device, non_blocking=True) for tensor in tensors_of(weights)]
        own.wait_stream(side)
        for copy in copies:
            copy.record_stream(own)
        try:
            yield rebuilt(weights, copies)
        finally:
            self._ends.append(own.record_event())


@functools.cache
def _upload_stream(device: torch.device) -> torch.Stream:
    """One for all runs, since the allocator keeps memory apart for each stream."""
    return torch.Stream(device)


def _in_format(slot: Slot, weight: Tensor) -> Weight:
    is_packed = slot.name == "weight" and formats.is_quantised(slot.module)
    return formats.read(slot.module, weight) if is_packed else weight


def _cast(slot: Slot, weight: Weight) -> Weight:
    if isinstance(weight, Tensor) and weight.is_floating_point():
        return weight.to(hooks.compute_dtype(slot.module) or weight.dtype)
    return weight
