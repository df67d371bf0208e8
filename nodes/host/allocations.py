"""Works with the Comfy compiler's recording if a trial shows that we can, or else turns it off."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import TypeVar

import torch

from warmstart.host.allocations import Allocations
from warmstart.threads import garbage
from warmstart.torchutil import devices

from ..comfyui import recording
from ..comfyui.compat import Capability, capabilities

_Value = TypeVar("_Value")
_MOST_OUTLIVED = 3  # recordings in a run. Libraries make their workspaces in the first.


class ComfyAllocations(Allocations):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._call: ExitStack | None = None  # while the host may record
        self._has_ended = False
        self._rogues = self._outlived = 0

    @contextmanager
    def model_call(self) -> Iterator[None]:
        # Another thread may have turned it off, and would turn it on in the middle of this call.
        is_on = recording.is_on(self._device) or recording.turned_off.is_ours
        if self._call is not None or not is_on:
            yield
            return
        with ExitStack() as stack:
            if self._can_cooperate():
                stack.enter_context(self._recorded(stack))
            else:
                stack.enter_context(recording.turned_off(self._device))
            yield

    def aside(self) -> AbstractContextManager[None]:
        """No pause, since those do not nest, and the host calls some blocks inside its own."""
        graph = self._call and recording.current_if_open()
        return graph.use_stream(self._idle_stream) if graph else nullcontext()

    def set_up_aside(
        self, manager: AbstractContextManager[_Value]
    ) -> AbstractContextManager[_Value]:
        return manager if self._call is None else self._with_ends_aside(manager)

    def after_block(self) -> None:
        """Freeing such a tensor would fail the job, unless the recording has handed it over."""
        if self._call and recording.current_if_open() and recording.rogues() > self._rogues:
            self._outlived += 1
            self.end()

    def end(self) -> None:
        if (call := self._call) is not None:
            self._call, self._has_ended = None, self._has_ended or recording.current() is not None
            call.enter_context(recording.turned_off(self._device))

    def _can_cooperate(self) -> bool:
        if recording.turned_off.is_ours or not recording.suits_us():
            return False
        if self._outlived >= _MOST_OUTLIVED:
            return False
        trial = partial(recording.try_stepping_aside, self._device, self._idle_stream)
        return capabilities.confirm(Capability.RECORDING, trial)

    @contextmanager
    def _recorded(self, stack: ExitStack) -> Iterator[None]:
        if self._has_ended:  # torch's allocator has served the rest of that step, and kept it all
            self._has_ended = False
            devices.synchronize(self._device)
            devices.empty_cache(self._device)
        self._call, self._rogues = stack, recording.rogues()
        try:
            with garbage.paused():  # the collector would free a tensor in any block
                yield
        finally:
            self._call = None

    @contextmanager
    def _with_ends_aside(self, manager: AbstractContextManager[_Value]) -> Iterator[_Value]:
        with ExitStack() as stack:
            with self.aside():
                value = stack.enter_context(manager)
            yield value
            with self.aside():
                stack.close()

    @cached_property
    def _idle_stream(self) -> torch.cuda.Stream:
        """Torch hands each stream out again and again, but nobody asks for this priority."""
        return torch.cuda.Stream(self._device, priority=-1)
