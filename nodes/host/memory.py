"""Makes room in VRAM at the cost of dynamic models that ComfyUI is not using."""

from functools import partial

import comfy.model_management as mm

from warmstart.host.memory import Memory

from ..comfyui.compat import Capability, capabilities


class ComfyMemory(Memory):
    def reclaim(self, size: float) -> None:
        capabilities.attempt(Capability.MAKING_ROOM, partial(self._evict_idle, size), None)

    def evictable(self) -> float:
        return capabilities.attempt(Capability.MAKING_ROOM, self._dynamic_bytes, 0.0)

    def _evict_idle(self, size: float) -> None:
        """Frees pages of dynamic models that this run does not use, longest unused first."""
        entries = [entry for entry in mm.current_loaded_models if not entry.currently_used]
        patchers = [e.model for e in entries if e.model is not None and e.model.is_dynamic()]
        vbars = [vbar for p in patchers if (vbar := p.model.dynamic_vbars.get(self.device))]
        if sum(vbar.loaded_size() for vbar in vbars) >= size:
            for vbar in reversed(vbars):
                size -= vbar.free_memory(size) if size > 0 else 0

    def _dynamic_bytes(self) -> float:
        dynamic = (patcher for patcher in mm.loaded_models() if patcher and patcher.is_dynamic())
        return float(sum(p.loaded_size() for p in dynamic if p.load_device == self.device))
