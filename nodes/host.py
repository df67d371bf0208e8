"""ComfyUI, as the engine sees it."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

from warmstart.backlog import Backlog
from warmstart.callouts import Exchange
from warmstart.fingerprint import source_digest
from warmstart.host import Arguments, Host, Slot

from . import layers, patches, split_patches, stand_ins, weights
from .compatibility import relying_on_internals
from .progress import Progress
from .refill import Refill

# They move weights and poll for cancels. Their globals are counters and streams.
_PLUMBING_MODULES = (
    "comfy.model_management",
    "comfy.memory_management",
    "comfy_kitchen",
    "comfy_aimdo",
)
_PLUMBING_FUNCTIONS = ("cast_bias_weight", "uncast_bias_weight")


def family_name(patcher: Any) -> str:
    """ComfyUI's own name for the architecture, such as SD15, SDXL, Flux or ControlNet."""
    return type(getattr(patcher.model, "model_config", patcher.model)).__name__


class ComfyHost(Host):
    packages = frozenset({"comfy", "comfy_extras"})
    version = source_digest(*(Path(m.__file__ or "") for m in (stand_ins, patches, split_patches)))

    def __init__(self, patcher: Any, dtype: torch.dtype | None, progress: Progress) -> None:
        super().__init__(patcher.load_device, dtype)
        self.family = family_name(patcher)
        self.estimate = 0.0  # of the current step's memory
        self.refill: Refill | None = None  # of a switch that is left for the first step
        self._arriving: Refill | None = None
        self._appeal = weights.Appeal()
        # A plan outlives its run, and must not keep the MODEL alive.
        self._patcher, self._progress = weakref.proxy(patcher), progress

    def is_bookkeeping(self, attribute: str) -> bool:
        return attribute in layers.BOOKKEEPING or attribute.endswith("_comfy_model_dtype")

    def weight_attributes(self, module: nn.Module) -> Sequence[str]:
        # Each load makes these lists anew, so they also show that a load happened.
        return ("weight_function", "bias_function") if layers.is_comfy_op(module) else ()

    def twin_class(self, module: nn.Module) -> type[nn.Module]:
        return layers.plain_class(type(module))

    def twin_attributes(self, module: nn.Module) -> dict[str, object]:
        # The casting path suits any weight, so one trace serves every way of loading a model.
        return {"comfy_cast_weights": True} if layers.is_comfy_op(module) else {}

    def unsupported(self, module: nn.Module) -> str | None:
        return layers.unsupported(module)

    def is_opaque(self, module: nn.Module) -> bool:
        return layers.is_opaque(module)

    def is_plumbing(self, module_name: str, function: str) -> bool:
        return (
            module_name.startswith(_PLUMBING_MODULES)
            or (module_name == "comfy.ops" and function in _PLUMBING_FUNCTIONS)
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

    def hold_weights(self) -> AbstractContextManager[Hashable | None]:
        return weights.hold(self._patcher, self.device, self.step_memory(), self._appeal)

    def weights_epoch(self) -> Hashable:
        with relying_on_internals():
            return weights.contents(self._patcher)

    def is_steady(self, slots: Sequence[Slot]) -> bool:
        return weights.is_steady(slots)

    def streaming(self) -> AbstractContextManager[None]:
        return weights.streaming(self._patcher, self.device)

    @contextmanager
    def arriving_weights(self) -> Iterator[bool]:
        self._arriving, self.refill = self.refill, None
        try:
            yield bool(self._arriving)
        finally:
            self._arriving = None  # ComfyUI fills any slot that is left

    def in_place(self, slots: Sequence[Slot]) -> list[Tensor] | None:
        return weights.in_place(slots, self.device, self.compute_dtype or torch.float32)

    def lend(self, slots: Sequence[Slot]) -> AbstractContextManager[list[Tensor]]:
        if self._arriving:
            with relying_on_internals():
                self._arriving.fill(slot.module for slot in slots)
        return weights.lend(slots, self.device, self.compute_dtype or torch.float32)

    def moves_between_runs(self, slot: Slot) -> bool:
        if self._patcher.is_dynamic():
            return not hasattr(slot.module, "_v")
        return weights.is_cast_anew(slot, self.compute_dtype or torch.float32)

    def reclaim(self, size: float) -> None:
        weights.evict_idle(self.device, size)

    def evictable_memory(self) -> float:
        loaded = filter(None, comfy.model_management.loaded_models())
        dynamic = [p for p in loaded if p.is_dynamic() and p.load_device == self.device]
        return float(sum(patcher.loaded_size() for patcher in dynamic))

    def step_memory(self) -> float:
        return float(self.estimate)

    def attend(self, backlog: Backlog) -> bool:
        try:
            from .between_jobs import attend

            return attend(backlog)
        except (ImportError, AttributeError):  # a ComfyUI without that hook
            return False

    def check_cancelled(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()

    def show_progress(self, text: str) -> None:
        self._progress.working(text)
