"""How much VRAM the host has to spare: when optional memory may be taken, and when it must go."""

import math
from contextlib import suppress

import torch

from ..torchutil import devices

_GIB = 2**30
RESERVE = 1 * _GIB  # the host's allocator starts to evict weights below about half of this
_SLACK = 128 * 2**20  # so that what was just made is not under pressure at the next step
_IDLE_RESERVE = 4 * _GIB  # what follows a sampler is usually a VAE decode
_COMPILER = 1.5 * _GIB  # a worker that has the GPU: its context, and the tensors that it times on
_CONTEXT = 0.75 * _GIB


class Memory:
    """A host answers `free`, `evictable`, `evict` and `reclaim`. The rest is our policy."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.step_bytes = 0.0  # the host's estimate of what the current step needs besides weights

    def free(self) -> float:
        """Bytes that can be allocated without pushing anything out."""
        return float(devices.free_bytes(self.device) + devices.cached_bytes(self.device))

    def evictable(self) -> float:
        """Bytes of weights that leave VRAM by themselves when an allocation needs the room."""
        return 0.0

    def evict(self, size: float) -> None:
        """Between steps: give the driver this many of those bytes, until the next model loads."""

    def reclaim(self, size: float) -> None:
        """Free this many bytes of what other models left in VRAM, if there are that many."""

    def find_room(self, size: float) -> bool:
        """For what speeds up every step, and so is worth more than an idle model's weights."""
        needed = size + self.step_bytes + RESERVE + _SLACK
        if (missing := needed - self.free()) <= 0:
            return True
        self.reclaim(missing)
        return self.free() >= needed

    def under_pressure(self) -> bool:
        return self.free() < RESERVE

    def spare_between_runs(self) -> float:
        """Bytes that could be kept, over and above what is. Negative if too much is kept."""
        if math.isinf(free := self.free()):
            return -1  # nothing would tell us when to give it back
        return free - max(_IDLE_RESERVE, 4 * self.step_bytes)

    def may_keep_between_runs(self) -> bool:
        return self.spare_between_runs() > 0

    def compilers_that_fit(self, running: int, *, idle: bool) -> int:
        """A worker starts only in VRAM that is free, and goes on unless a step could not fit."""
        if math.isinf(free := devices.free_bytes(self.device)):
            return 1
        if not idle and not self.step_fits():
            return 0
        spare = free if idle else free - max(self.step_bytes + RESERVE, _IDLE_RESERVE)
        return max(running, int(spare // _COMPILER))

    def step_fits(self, beside: float = 0) -> bool:
        return self.free() + self.evictable() >= self.step_bytes + RESERVE + beside

    def squeeze_in_compiler(self, tensor_bytes: float) -> bool:
        """After a step on a full card: makes room for one worker, out of weights that can stream.

        The allocator keeps what the step used, so the next one does not need that room.
        """
        needed = _CONTEXT + tensor_bytes
        if self.evictable() < needed or not self.step_fits(needed):
            return False
        if (missing := needed + RESERVE / 2 - devices.free_bytes(self.device)) > 0:
            self.evict(missing)
        return devices.free_bytes(self.device) >= needed

    def make_room_for_compiler(self) -> None:
        """A host that fills VRAM with weights evicts for an allocation, but not for a process."""
        if devices.free_bytes(self.device) < _COMPILER:
            with suppress(torch.OutOfMemoryError):
                torch.empty(2 * _GIB, dtype=torch.uint8, device=self.device)
            devices.synchronize(self.device)
            devices.empty_cache(self.device)


def under_pressure_while_idle(device: torch.device) -> bool:
    """By the driver's count, since it is another process that may need the memory."""
    return devices.free_bytes(device) < 2 * RESERVE
