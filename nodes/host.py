"""ComfyUI, as the engine sees it."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

from warmstart.host import Host
from warmstart.host.code import Code
from warmstart.host.jobs import IdleWork, Jobs
from warmstart.host.layers import Layers
from warmstart.host.memory import Memory
from warmstart.host.weights import Slot, WeightSource
from warmstart.ops.callouts import Exchange
from warmstart.ops.context import HostLinear
from warmstart.torchutil.arguments import Arguments
from warmstart.torchutil.environment import source_digest
from warmstart.weights.formats import Weight

from . import layers, patches, split_patches, stand_ins, weights
from .comfyui import attention, compat, formats, gguf, pinning
from .comfyui.compat import Capability, capabilities, relying_on_internals
from .progress import Progress

# They move weights and poll for cancels. Their globals are counters and streams.
_PLUMBING_MODULES = (
    "comfy.model_management",
    "comfy.memory_management",
    "comfy.model_prefetch",
    "comfy_kitchen",
    "comfy_aimdo",
)
# These hand addresses to native code. Only the operators in front of them can be traced.
_LAUNCHING_MODULES = ("comfy_kitchen.backends", "comfy_kitchen.registry")
_ADAPTERS = (stand_ins, attention, patches, split_patches)
_PLUMBING_FUNCTIONS = {
    "comfy.ops": ("cast_bias_weight", "uncast_bias_weight"),
    # A ControlNet gives it no options, so its layers use the default dictionary for their notes.
    "comfy.ldm.modules.diffusionmodules.openaimodel": ("forward_timestep_embed",),
}


def family_name(patcher: Any) -> str:
    """ComfyUI's own name for the architecture, such as SD15, SDXL, Flux or ControlNet."""
    return type(getattr(patcher.model, "model_config", patcher.model)).__name__


class ComfyHost(Host):
    def __init__(self, patcher: Any, dtype: torch.dtype | None, progress: Progress) -> None:
        super().__init__(patcher.load_device, dtype)
        self.family = family_name(patcher)
        self.layers, self.code = ComfyLayers(), ComfyCode(patcher)
        self.weights = ComfyWeights(patcher, self)
        self.memory, self.jobs = ComfyMemory(self.device), ComfyJobs(progress)


class ComfyLayers(Layers):
    def is_bookkeeping(self, attribute: str) -> bool:
        return compat.is_bookkeeping(attribute)

    def weight_attributes(self, module: nn.Module) -> Sequence[str]:
        # Each load makes these lists anew, so they also show that a load happened.
        names = "weight_function", "bias_function", "comfy_force_cast_weights"
        return names if layers.is_packed(module) else names[:2] * layers.is_comfy_op(module)

    def twin_class(self, module: nn.Module) -> type[nn.Module]:
        return layers.plain_class(type(module))

    def twin_attributes(self, module: nn.Module) -> dict[str, object]:
        # The casting path suits any weight, so one trace serves every way of loading a model.
        return {"comfy_cast_weights": True} if layers.is_comfy_op(module) else {}

    def unsupported(self, module: nn.Module) -> str | None:
        return layers.unsupported(module)

    def is_opaque(self, module: nn.Module) -> bool:
        return layers.is_opaque(module)

    def is_packed(self, module: nn.Module) -> bool:
        return layers.is_packed(module)

    def is_plain_linear(self, module: nn.Module) -> bool:
        return layers.is_plain_linear(module)

    def stand_in_attributes(self) -> dict[str, object]:
        # With this flag `linear_input_act` calls the layer, and does not fetch its weight itself.
        return {"_full_precision_mm": True}


class ComfyCode(Code):
    packages = frozenset({"comfy", "comfy_extras"})
    version = source_digest(*(Path(m.__file__ or "") for m in _ADAPTERS))

    def __init__(self, patcher: Any) -> None:
        self.packages |= gguf.packages(patcher)

    def cannot_be_traced(self, module_name: str) -> bool:
        return module_name.startswith(_LAUNCHING_MODULES)

    def is_plumbing(self, module_name: str, function: str) -> bool:
        return (
            module_name.startswith(_PLUMBING_MODULES)
            or function in _PLUMBING_FUNCTIONS.get(module_name, ())
            or super().is_plumbing(module_name, function)
        )

    def is_adapter(self, module_name: str) -> bool:
        return module_name.startswith(f"{__package__}.")

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return stand_ins.decompositions()

    def tracing(self) -> AbstractContextManager[None]:
        return stand_ins.tracing()

    def block_arguments(
        self, block: nn.Module, arguments: Arguments, exchange: Exchange
    ) -> Arguments:
        return patches.block_arguments(block, arguments, exchange)

    def step_arguments(self, arguments: Arguments) -> Arguments:
        return patches.step_arguments(arguments)

    def shows_activations(self, arguments: Arguments) -> bool:
        return patches.shows_activations(arguments)


class ComfyWeights(WeightSource):
    def __init__(self, patcher: Any, host: Host) -> None:
        self._host, self._device = weakref.proxy(host), host.device
        self._retry, self._dynamic = pinning.PinRetry(), bool(patcher.is_dynamic())
        # A plan outlives its run, and must not keep the MODEL alive.
        self._patcher = weakref.proxy(patcher)

    def hold(self) -> AbstractContextManager[Hashable | None]:
        return pinning.hold(self._patcher, self._device, self._host.memory.step_bytes, self._retry)

    def epoch(self) -> Hashable:
        with relying_on_internals():
            return pinning.contents(self._patcher)

    def is_steady(self, slots: Sequence[Slot]) -> bool:
        return weights.is_steady(slots)

    def streaming(self) -> AbstractContextManager[None]:
        return pinning.streaming(self._patcher, self._device)

    def in_place(self, slots: Sequence[Slot]) -> list[Weight] | None:
        return weights.in_place(slots, self._device, self._host.compute_dtype or torch.float32)

    def lend(self, slots: Sequence[Slot]) -> AbstractContextManager[list[Weight]]:
        dtype = self._host.compute_dtype or torch.float32
        return weights.lend(slots, self._device, dtype, dynamic=self._dynamic)

    def origins(self, slot: Slot) -> list[Tensor]:
        return weights.origins(slot)

    def moves_between_runs(self, slot: Slot, tensor: Tensor) -> bool:
        dtype = self._host.compute_dtype or torch.float32
        return weights.moves_between_runs(slot, tensor, dtype, dynamic=self._dynamic)

    def int8_linear(self) -> HostLinear | None:
        return formats.int8_operator()


class ComfyMemory(Memory):
    def reclaim(self, size: float) -> None:
        evict = partial(pinning.evict_idle, self.device, size)
        capabilities.attempt(Capability.MAKING_ROOM, evict, None)

    def evictable(self) -> float:
        count = partial(pinning.evictable, self.device)
        return capabilities.attempt(Capability.MAKING_ROOM, count, 0.0)


class ComfyJobs(Jobs):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def run_when_idle(self, work: IdleWork) -> bool:
        def attend() -> bool:
            from . import between_jobs

            return between_jobs.attend(work)

        return capabilities.attempt(Capability.BACKGROUND, attend, False)

    def check_cancelled(self) -> None:
        try:
            if capabilities.is_on(Capability.CANCELLING):
                comfy.model_management.throw_exception_if_processing_interrupted()
        except compat.CHANGES as error:  # anything else is the cancel
            capabilities.turn_off(Capability.CANCELLING, error)

    def show_progress(self, text: str) -> None:
        self._progress.working(text)
