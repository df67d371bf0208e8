"""Sees to it that our optional memory goes when anybody else needs it.

ComfyUI asks the entries of its list of loaded models for memory, so we put one there. Nobody asks
on behalf of another process, so between jobs a thread looks at the card. A node that allocates VRAM
without going through that list cannot make us give way.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import comfy.model_management as mm
import comfy.model_patcher
import torch
from torch import nn

from warmstart.host import memory
from warmstart.torchutil import devices

from ..comfyui.compat import Capability, capabilities, class_named
from ..comfyui.jobs import between_jobs, job_queue, poll
from ..comfyui.services import services
from ..weights.offloaded import OffloadedLayers

_EVERYTHING = 1e29  # bytes; ComfyUI asks for more than this when it unloads all models
_LOOK_EVERY = 0.5  # seconds
_LoadedModel: Any = class_named("comfy.model_management.LoadedModel")


class WarmstartMemory(nn.Module):
    """The name under which ComfyUI's log shows our entry."""


class _Entry(_LoadedModel):
    def __init__(self, device: torch.device, release: Callable[[torch.device, bool], None]) -> None:
        self._patcher = comfy.model_patcher.ModelPatcher(WarmstartMemory(), device, device)
        self._release = release
        super().__init__(self._patcher)
        for name in ("model_offloaded_memory", "model_unload"):
            getattr(super(), name)  # ComfyUI must still call what we put in its place
        self.currently_used = False

    def model_load(self, *_: object, **__: object) -> Any:
        self.real_model = weakref.ref(self._patcher.model)
        self.model_finalizer = weakref.finalize(self._patcher.model, int)
        return self._patcher.model

    def model_offloaded_memory(self) -> int:
        return 2**60  # whoever has the most is asked first, so we go before any weight does

    def model_unload(self, memory_to_free: float | None = None, *_: object, **__: object) -> bool:
        self._release(self.device, memory_to_free is None or memory_to_free > _EVERYTHING)
        return True


class KeptMemory:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watched: set[torch.device] = set()
        self._unwanted: set[torch.device] = set()  # to be freed at the next safe moment

    def register(self, device: torch.device) -> None:
        """Call it on the thread that runs jobs, after anything was kept.

        If ComfyUI could not ask for that memory, it goes at once.
        """
        capabilities.attempt(Capability.KEEPING, partial(self._register, device), None)
        if not capabilities.is_on(Capability.KEEPING):
            services.engine.release_all(device)

    def _register(self, device: torch.device) -> None:
        listed = mm.current_loaded_models
        if not any(isinstance(entry, _Entry) and entry.device == device for entry in listed):
            entry = _Entry(device, self._release)
            entry.model_load()
            listed.append(entry)
        with self._lock:
            self._free_unwanted()
            services.ram_cache(OffloadedLayers).trim()
            if job_queue() and device not in self._watched and services.engine.holders(device):
                stop = partial(self._stop_watching, device)
                poll("warmstart-vram", _LOOK_EVERY, partial(self._watch, device), stop)
                self._watched.add(device)

    def free(self, unwanted: Iterable[torch.device]) -> bool:
        """For any thread. False if a job runs, and so it is left until a model has finished."""
        with between_jobs() as idle, self._lock:
            self._unwanted.update(unwanted)
            if idle:
                self._free_unwanted()
            return idle

    def _free_unwanted(self) -> None:
        while self._unwanted:
            self._release(self._unwanted.pop(), everything=True)

    def _release(self, device: torch.device, everything: bool) -> None:
        with self._lock:
            services.engine.release_all(device)
            if everything:
                services.clear_ram_caches()
            services.ram_cache(OffloadedLayers).trim()
        devices.synchronize(device)
        devices.empty_cache(device)

    def _stop_watching(self, device: torch.device) -> None:
        """The next run that keeps anything starts another thread."""
        with self._lock:
            self._watched.discard(device)

    def _watch(self, device: torch.device) -> bool:
        """False once the watch is over."""
        with between_jobs() as idle, self._lock:
            if idle:
                self._free_unwanted()
                capabilities.attempt(Capability.KEEPING, partial(self._look, device), None)
                if not capabilities.is_on(Capability.KEEPING):
                    self._watched.discard(device)
                    self._release(device, everything=False)
            return device in self._watched

    def _look(self, device: torch.device) -> None:
        holders = services.engine.holders(device)
        if not holders:
            self._watched.discard(device)
            return
        # Unloading through a clone that lacks our callback tells us nothing.
        models = [patcher.model for patcher in mm.loaded_models() if patcher is not None]
        loaded = {id(getattr(model, "diffusion_model", model)) for model in models}
        short = memory.under_pressure_while_idle(device)
        for model in holders:
            if short or id(model) not in loaded:
                services.engine.release(model)
                devices.empty_cache(device)


kept_memory = KeptMemory()
