"""Makes room in VRAM at the cost of dynamic models, first of those that are not in use."""

from functools import partial
from typing import Any

import comfy.model_management as mm

from warmstart.host.memory import Memory

from ..comfyui import recording
from ..comfyui.compat import Capability, capabilities


class ComfyMemory(Memory):
    def free(self) -> float:
        """A recording keeps a step's memory for the next, as torch's allocator does."""
        return super().free() + getattr(recording.current(), "physical_bytes", 0)

    def reclaim(self, size: float) -> None:
        capabilities.attempt(Capability.MAKING_ROOM, partial(self._evict_idle, size), None)

    def evict(self, size: float) -> None:
        capabilities.attempt(Capability.MAKING_ROOM, partial(self._evict_any, size), None)

    def evictable(self) -> float:
        return capabilities.attempt(Capability.MAKING_ROOM, self._dynamic_bytes, 0.0)

    def _evict_idle(self, size: float) -> None:
        """Frees pages of dynamic models that this run does not use, longest unused first."""
        vbars = self._vbars(in_use=False)
        if sum(vbar.loaded_size() for vbar in vbars) >= size:
            _free(vbars, size)

    def _evict_any(self, size: float) -> None:
        _free([*self._vbars(in_use=False), *self._vbars(in_use=True)], size)

    def _vbars(self, *, in_use: bool) -> list[Any]:
        entries = [e for e in reversed(mm.current_loaded_models) if e.currently_used == in_use]
        patchers = [e.model for e in entries if e.model is not None and e.model.is_dynamic()]
        return [vbar for p in patchers if (vbar := p.model.dynamic_vbars.get(self.device))]

    def _dynamic_bytes(self) -> float:
        dynamic = (patcher for patcher in mm.loaded_models() if patcher and patcher.is_dynamic())
        return float(sum(p.loaded_size() for p in dynamic if p.load_device == self.device))


def _free(vbars: list[Any], size: float) -> None:
    for vbar in vbars:
        size -= vbar.free_memory(size) if size > 0 else 0
