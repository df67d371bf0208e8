"""Keeps a dynamic model's pages in VRAM for a step or for one block, or out of it."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from warmstart.host.memory import RESERVE
from warmstart.torchutil import devices

from ..comfyui.compat import Capability, capabilities

_RECOUNT = 2.0  # seconds between two of ComfyUI's counts of free VRAM


class PinRetry:
    """When to ask again for pages that fit but were refused: once a run, after a new count.

    A count from the middle of a VAE's call is gigabytes short, and a refusal lasts for the run.
    Meanwhile the model streams, without CUDA graphs.
    """

    def __init__(self) -> None:
        self._due: float | None = None

    @property
    def was_refused(self) -> bool:
        return self._due is not None

    def is_due(self) -> bool:
        """Call it after each refusal."""
        now = time.monotonic()
        if self._due is None:
            self._due = now + _RECOUNT
        if now < self._due:
            return False
        self._due = math.inf
        return True


class Pages:
    """Those of some layers, which are filled now."""

    def __init__(self, ops: Sequence[Any]) -> None:
        self._slots = [(op._v, op._v_signature, op) for op in ops]
        self._pinned = 0  # how many of the slots

    def pin(self) -> bool:
        """False if a slot was evicted, emptied or filled again. Then none is pinned."""
        intact = False
        try:
            for (vbar, address, size), filled, op in self._slots:
                if filled is None or op._v_signature is not filled:
                    return False
                if (serials := vbar.fault(address, size)) is None:
                    return False
                self._pinned += 1
                if bytes(serials) != bytes(filled):
                    return False
            intact = True
        finally:
            if not intact:
                self.unpin()
        return True

    def unpin(self) -> None:
        pinned, self._pinned = self._slots[: self._pinned], 0
        _undo(lambda: [vbar.unpin(address, size) for (vbar, address, size), *_ in pinned])


@contextmanager
def hold(
    patcher: Any, device: torch.device, step_memory: float, retry: PinRetry
) -> Iterator[Hashable | None]:
    """Pins the whole model for a step. The epoch changes whenever its contents may have."""
    with ExitStack() as stack:
        pin = partial(_pin, patcher, device, step_memory, retry, stack)
        yield capabilities.attempt(Capability.PINNING, pin, None)


def contents(patcher: Any) -> Hashable:
    return object() if has_hooks(patcher) else patcher.model.current_weight_patches_uuid


def has_hooks(patcher: Any) -> bool:
    """Hook LoRAs are written into the weights in place, between two calls of one step."""
    return bool(patcher.hook_patches or patcher.current_hooks is not None)


def owns(patcher: Any, device: torch.device, slotted: Sequence[Any]) -> bool:
    """Another pack can add layers that a patcher of its own has loaded."""
    return all(op._v[0] is vbar_of(patcher, device) for op in slotted)


def vbar_of(patcher: Any, device: torch.device) -> Any:
    vbar = patcher.model.dynamic_vbars.get(device) if patcher.is_dynamic() else None
    return vbar if vbar is not None and vbar.offset else None


def _pin(
    patcher: Any, device: torch.device, step_memory: float, retry: PinRetry, stack: ExitStack
) -> Hashable:
    if (vbar := vbar_of(patcher, device)) is None:
        return (contents(patcher),)
    # Pinned pages cannot make way for activations, so pin only if both fit. The patcher counts
    # every page that could be evicted as free, ours included.
    size = vbar.offset
    needed = size + step_memory + RESERVE
    surely_free = devices.free_bytes(device) + vbar.loaded_size()  # ten times quicker
    fits = surely_free > needed or patcher.get_free_memory(device) > needed
    serials = vbar.fault(vbar.base_addr, size) if fits else None
    if serials is None and fits and retry.is_due():
        vbar.set_watermark(vbar.max_size)  # ComfyUI lowers it again if VRAM really is short
        serials = vbar.fault(vbar.base_addr, size)
    if serials is None:
        return None
    stack.callback(_undo, lambda: vbar.unpin(vbar.base_addr, size))  # evictions wait for the GPU
    # ComfyUI evicts pages above a limit, which we raise for the step. Otherwise an eviction would
    # lower the watermark past every pinned page, and the rest of the run would stream.
    vbar.set_watermark_limit(size)
    stack.callback(_undo, lambda: vbar.set_watermark_limit(0))
    return (contents(patcher), bytes(serials))


def _undo(work: Callable[[], object]) -> None:
    """The step is done by now, and must not be lost to this."""
    try:
        work()
    except Exception as error:
        capabilities.turn_off(Capability.PINNING, error)


@contextmanager
def streaming(patcher: Any, device: torch.device) -> Iterator[None]:
    """Empties the model's pages, and keeps them empty meanwhile."""

    def empty() -> None:
        if (vbar := vbar_of(patcher, device)) is not None:
            stack.callback(_undo, vbar.prioritize)  # which lifts the watermark again
            vbar.free_memory(vbar.max_size)
            vbar.set_watermark(0)

    with ExitStack() as stack:
        capabilities.attempt(Capability.MAKING_ROOM, empty, None)
        yield


def signature(op: Any) -> Any:
    """What `_v_signature` must be for the slot to count as filled. None if it is not resident."""
    vbar, address, size = op._v
    serials = vbar.fault(address, size)
    if serials is not None:
        _undo(lambda: vbar.unpin(address, size))
    return serials


def is_filled(op: Any) -> bool:
    now = None if op._v_signature is None else signature(op)
    return now is not None and bytes(now) == bytes(op._v_signature)
