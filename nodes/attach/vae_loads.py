"""Spares a VAE's jobs ComfyUI's load, which under dynamic VRAM takes longer than our decode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from warmstart.base.options import Options
from warmstart.base.watch import Watch
from warmstart.torchutil import modules

from ..comfyui.services import services
from ..weights.layers import ComfyLayers
from ..weights.reload import LastLoads, Loading


@contextmanager
def skipping(patcher: Any, options: Options) -> Iterator[None]:
    if not patcher.is_dynamic():
        yield
        return
    # ComfyUI itself merges a changed LoRA into the slots that were emptied for it.
    loading = Loading(patcher, services.ram_cache(LastLoads), options, refill=lambda _: None)
    with loading.active():
        yield
    last: Any = loading.last
    if last is not None and last.plan is None:
        last.plan = _watch_layers(patcher.model)  # a load asks a plan only whether it has changed


def _watch_layers(model: nn.Module) -> Watch:
    """It notices a load through a VAE that is not ours, an unload, and a replaced layer."""
    watch, layers = Watch(), ComfyLayers()
    for module in model.modules():
        watch.add(modules.tables(module))
        for name in layers.weight_attributes(module):
            watch.add_attribute(module, name)
    return watch
