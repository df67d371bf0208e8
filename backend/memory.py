"""When optional memory may be taken, and when it must be given back."""

import math
from contextlib import suppress

import torch

from . import devices
from .host import Host

_GIB = 2**30
RESERVE = 1 * _GIB  # the host's allocator starts to evict weights below about half of this
_SLACK = 128 * 2**20  # so that what was just made is not under pressure at the next step
_IDLE_RESERVE = 4 * _GIB  # what follows a sampler is usually a VAE decode
_COMPILER = 1.5 * _GIB  # its CUDA context, and the tensors that it tunes kernels on


def find_room(host: Host, size: float) -> bool:
    """For what speeds up every step, and so is worth more than an idle model's weights."""
    needed = size + host.step_memory() + RESERVE + _SLACK
    if (missing := needed - host.free_memory()) <= 0:
        return True
    host.reclaim(missing)
    return host.free_memory() >= needed


def under_pressure(host: Host) -> bool:
    return host.free_memory() < RESERVE


def under_pressure_while_idle(device: torch.device) -> bool:
    """By the driver's count, since it is another process that may need the memory."""
    return devices.free_bytes(device) < 2 * RESERVE


def spare_between_runs(host: Host) -> float:
    """Bytes that could be kept, over and above what is. Negative if too much is kept."""
    if host.device.type == "cpu" or math.isinf(free := host.free_memory()):
        return -1  # nothing would tell us when to give it back
    return free - max(_IDLE_RESERVE, 4 * host.step_memory())


def may_keep_between_runs(host: Host) -> bool:
    return spare_between_runs(host) > 0


def compilers_that_fit(host: Host, running: int, *, idle: bool) -> int:
    """A worker starts only in VRAM that is free, and goes on unless a step could not fit."""
    if math.isinf(free := devices.free_bytes(host.device)):
        return 1
    needed = 0 if idle else host.step_memory() + RESERVE
    if not idle and host.free_memory() + host.evictable_memory() < needed:
        return 0
    spare = free if idle else free - max(needed, _IDLE_RESERVE)
    return max(running, int(spare // _COMPILER))


def make_room_for_compiler(host: Host) -> None:
    """A host that fills VRAM with weights evicts some for an allocation, but not for a process."""
    if devices.free_bytes(host.device) < _COMPILER:
        with suppress(torch.OutOfMemoryError):
            torch.empty(2 * _GIB, dtype=torch.uint8, device=host.device)
        devices.synchronize(host.device)
        devices.empty_cache(host.device)
