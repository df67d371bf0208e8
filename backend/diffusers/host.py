"""Diffusers, as the engine sees it. For a model of another package it is plain PyTorch."""

import functools
import sys
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import Unsupported
from ..base.packages import package_of
from ..host import Host
from ..host.code import Code
from ..host.layers import Layers
from ..host.weights import Slot, WeightSource
from ..ops.callouts import Exchange
from ..torchutil.arguments import Arguments
from ..torchutil.environment import source_digest
from .lora import MergedLoras
from .lora_layers import OTHER_KIND, is_adapter

# The attention processors that compile. They have no settings of their own, and end in torch's
# attention function.
_PROCESSORS = {
    "diffusers.models.attention_processor": (
        *("AttnProcessor2_0", "FusedAttnProcessor2_0"),
        *("JointAttnProcessor2_0", "FusedJointAttnProcessor2_0"),
    ),
    "diffusers.models.transformers.transformer_flux": ("FluxAttnProcessor",),
}
_DISPATCH = "diffusers.models.attention_dispatch"
_OTHER_BACKEND = "another attention backend was chosen"
# Estimates of a step's memory, for a UNet and for a transformer of tokens.
_BYTES_A_LATENT_PIXEL, _BYTES_A_TOKEN = 32 * 1024, 256 * 1024


def is_from_diffusers(value: object) -> bool:
    return any(package_of(kind.__module__) == "diffusers" for kind in type(value).__mro__)


class DiffusersHost(Host):
    """Its memory and its jobs are those of plain PyTorch."""

    def __init__(self, device: torch.device, loras: MergedLoras | None = None) -> None:
        super().__init__(device)
        loras = loras or MergedLoras()
        self.layers, self.code = DiffusersLayers(loras), DiffusersCode()
        self.weights = DiffusersWeights(device, loras)

    def note_input(self, x: Tensor) -> None:
        """Estimates from it how much memory a step needs."""
        if x.ndim > 3:
            self.memory.step_bytes = x[:, 0].numel() * _BYTES_A_LATENT_PIXEL
        else:
            self.memory.step_bytes = x.shape[:-1].numel() * _BYTES_A_TOKEN


class DiffusersLayers(Layers):
    """Reads a LoRA's layer as the one inside it, and a processor as part of its layer's class."""

    def __init__(self, loras: MergedLoras) -> None:
        self._loras = loras

    def __getstate__(self) -> dict[str, object]:
        """A worker is given twins, which have no adapters."""
        return {"_loras": None}

    def is_bookkeeping(self, attribute: str) -> bool:
        return attribute == "processor"  # the twin's class stands for it

    def weight_attributes(self, module: nn.Module) -> Sequence[str]:
        return ("processor",) if "processor" in vars(module) else ()

    def plain_layer(self, module: nn.Module) -> nn.Module:
        return self._loras.plain_layer(module)

    def twin_class(self, module: nn.Module) -> type[nn.Module]:
        kinds: Any = type(module), type(processor := _stock_processor(module))
        return type(module) if processor is None else _with_processor(*kinds)

    def unsupported(self, module: nn.Module) -> str | None:
        if is_adapter(module) or package_of(type(module).__module__) == "peft":
            return f"an adapter could not be merged: {self._loras.problem or OTHER_KIND}"
        if "processor" in vars(module) and _stock_processor(module) is None:
            return f"its attention processor is not a usual one ({type(module.processor).__name__})"
        if any(type(w) not in (Tensor, nn.Parameter) for w in module.parameters(recurse=False)):
            return f"quantised and custom layers are not compiled ({type(module).__name__})"
        return None


class DiffusersCode(Code):
    packages = frozenset({"diffusers", "huggingface_hub"})  # the second decorates some methods
    version = source_digest(__file__)

    def is_plumbing(self, module_name: str, function: str) -> bool:
        # `block_arguments` looks at the attention backend, far quicker than a guard would.
        ours = module_name == _DISPATCH or module_name.startswith("diffusers.utils.")
        return ours or super().is_plumbing(module_name, function)

    def block_arguments(
        self, block: nn.Module, arguments: Arguments, exchange: Exchange
    ) -> Arguments:
        _require_usual_attention()
        for processor in filter(None, map(_stock_processor, block.children())):
            if any(vars(processor).values()):
                raise Unsupported(_OTHER_BACKEND)
        return arguments

    def step_arguments(self, arguments: Arguments) -> Arguments:
        _require_usual_attention()
        return arguments


class DiffusersWeights(WeightSource):
    """The modules' own weights, or for a layer with LoRAs the merged copy."""

    def __init__(self, device: torch.device, loras: MergedLoras) -> None:
        self.device, self._loras = device, loras

    def hold(self) -> AbstractContextManager[Hashable | None]:
        return nullcontext(self._loras.epoch)

    def in_place(self, slots: Sequence[Slot]) -> list[Tensor] | None:
        weights = [self._loras.kept_weight(slot) for slot in slots]
        ready = [w for w in weights if w is not None and w.device == self.device]
        return ready if len(ready) == len(slots) else None

    def lend(self, slots: Sequence[Slot]) -> AbstractContextManager[list[Tensor]]:
        if any(slot.stored().device != self.device for slot in slots):
            raise Unsupported("its weights are offloaded")
        return nullcontext([self._loras.weight(slot) for slot in slots])

    def origins(self, slot: Slot) -> list[Tensor]:
        return [] if self._loras.has_copy(slot) else [slot.stored()]

    def is_current(self, slots: Sequence[Slot]) -> bool:
        return self._loras.is_current(slots)


def _stock_processor(module: nn.Module) -> Any:
    """Its attention processor, if it has one of `_PROCESSORS`."""
    kind = type(processor := vars(module).get("processor"))
    return processor if kind.__name__ in _PROCESSORS.get(kind.__module__, ()) else None


@functools.cache
def _with_processor(kind: type, processor: type) -> type[nn.Module]:
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "processor": processor()})


def _require_usual_attention() -> None:
    for module, names in _PROCESSORS.items():
        for kind in filter(None, (getattr(sys.modules.get(module), name, None) for name in names)):
            own = getattr(kind.__call__, "__globals__", {}).get("__name__") == module
            if not own or getattr(kind, "_attention_backend", None):
                raise Unsupported(f"other code changed {kind.__name__}")
    registry = getattr(sys.modules.get(_DISPATCH), "_AttentionBackendRegistry", None)
    if registry is not None and registry.get_active_backend()[0] != "native":
        raise Unsupported(_OTHER_BACKEND)
