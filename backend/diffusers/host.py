"""Diffusers, as the engine sees it. For a model of another package it is plain PyTorch."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from ..base.packages import package_of
from ..host import Host
from ..host.code import Code
from ..host.layers import Layers
from ..ops.callouts import Exchange
from ..torchutil.arguments import Arguments
from ..torchutil.environment import source_digest
from . import attention, formats, hooks, parallel, records, trace_ops
from .lora import MergedLoras
from .lora_layers import OTHER_KIND, base_of, is_adapter
from .weights import DiffusersWeights

# Estimates of a step's memory, for a UNet and for a transformer of tokens.
_BYTES_A_LATENT_PIXEL, _BYTES_A_TOKEN = 32 * 1024, 256 * 1024


def is_from_diffusers(value: object) -> bool:
    return any(package_of(kind.__module__) == "diffusers" for kind in type(value).__mro__)


class DiffusersHost(Host):
    """Its memory and its jobs are those of plain PyTorch."""

    def __init__(
        self, device: torch.device, loras: MergedLoras | None = None, *, offloaded: bool = False
    ) -> None:
        super().__init__(device)
        loras = loras or MergedLoras()
        self.layers, self.code = DiffusersLayers(loras), DiffusersCode()
        self.weights = DiffusersWeights(device, loras, offloaded=offloaded)

    def note_input(self, x: Tensor) -> None:
        """Estimates from it how much memory a step needs."""
        if x.ndim > 3:
            self.memory.step_bytes = x[:, 0].numel() * _BYTES_A_LATENT_PIXEL
        else:
            self.memory.step_bytes = x.shape[:-1].numel() * _BYTES_A_TOKEN


class DiffusersLayers(Layers):
    """Reads a LoRA's layer as the one inside it, and a quantised one as its format."""

    def __init__(self, loras: MergedLoras) -> None:
        self._loras = loras

    def __getstate__(self) -> dict[str, object]:
        """A worker is given twins, which have no adapters."""
        return {"_loras": None}

    def is_bookkeeping(self, attribute: str) -> bool:
        return attribute == hooks.REGISTRY  # a hook shows in `forward`

    def plain_layer(self, module: nn.Module) -> nn.Module:
        return self._loras.plain_layer(module)

    def helper_attributes(self, helper: object) -> Mapping[str, object]:
        return attention.settings_of(helper)

    def needless_patches(self, module: nn.Module) -> Collection[str]:
        """With the first, torchao shows its format in a layer's `repr`."""
        return ("extra_repr", "forward") if hooks.only_bring_weights(module) else ("extra_repr",)

    def inner_forward(self, module: nn.Module) -> tuple[object, str] | None:
        return hooks.inner_forward(module)

    def is_packed(self, module: nn.Module) -> bool:
        return formats.is_quantised(module)

    def is_opaque(self, module: nn.Module) -> bool:
        is_apart = self._loras.stay_apart and is_adapter(module)
        return is_apart and isinstance(base_of(module), nn.Linear)

    def is_plain_linear(self, module: nn.Module) -> bool:
        layer = self.plain_layer(module)
        return super().is_plain_linear(layer) and not self.is_packed(layer)

    def unsupported(self, module: nn.Module) -> str | None:
        if is_adapter(module) or package_of(type(module).__module__) == "peft":
            return f"an adapter could not be merged: {self._loras.problem or OTHER_KIND}"
        weights = module.parameters(recurse=False)
        if not (self.is_packed(module) or all(map(formats.is_plain, weights))):
            return f"only linear layers may have quantised weights, not a {type(module).__name__}"
        return None


class DiffusersCode(Code):
    packages = frozenset({"diffusers", "huggingface_hub"})  # the second decorates some methods
    version = source_digest(
        __file__, *(it.__file__ for it in (attention, parallel, records, trace_ops))
    )

    def is_plumbing(self, module_name: str, function: str) -> bool:
        # `block_arguments` looks at the attention backend, far quicker than a guard would.
        ours = module_name == attention.DISPATCH or module_name.startswith("diffusers.utils.")
        return ours or super().is_plumbing(module_name, function)

    def tracing(self) -> AbstractContextManager[None]:
        return trace_ops.tracing()

    def block_arguments(
        self, block: nn.Module, arguments: Arguments, exchange: Exchange
    ) -> Arguments:
        for callout in attention.callouts_of(block):
            exchange.add(callout)
        return records.opened(arguments)

    def step_arguments(self, arguments: Arguments) -> Arguments:
        attention.require_usual_dispatch()
        return arguments
