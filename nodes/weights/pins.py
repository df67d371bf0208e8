"""Finds what ComfyUI has in pinned RAM. It can take a pin back, so none is ever remembered."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import comfy.model_management as mm
import comfy.pinned_memory
import torch
from torch import Tensor

from ..comfyui.compat import Differs

#: ComfyUI's pins for streamed layers, and for resident ones, which it gives up sooner.
WEIGHTS, PATCHES = ("weights", "weights-loaded"), ("patches", "patches-loaded")


class Owner:
    """Owns a pin, as one of ComfyUI's layers does. It stays on its layer from job to job."""

    def __init__(self, op: Any) -> None:
        self._pin_state = op._pin_state
        self._pins: dict[str, Any] = {}
        self.subset = WEIGHTS[0]
        self.contents: Hashable = None  # what the bytes in the pin were made from
        self.tail: Tensor | None = None  # those that the pin has no room for


def shielded(owner: Any, subsets: Sequence[str]) -> Tensor | None:
    """Its pin, if it has one. No other layer can take that from now on."""
    for subset in subsets:
        pin: Tensor | None = comfy.pinned_memory.get_pin(owner, subset=subset)
        if pin is not None:
            shield(owner, subset)
            return pin
    return None


def create(owner: Any, subset: str, size: int, fill: Callable[[Tensor], object]) -> None:
    """If there is room. A pin that exists counts as filled, so one that could not be must go."""
    comfy.pinned_memory.pin_memory(owner, subset=subset, size=size)
    if (pin := shielded(owner, [subset])) is not None:
        try:
            fill(pin)
        except BaseException:
            hand_over(owner, SimpleNamespace(_pins={}), subset)
            raise


def hand_over(owner: Any, heir: Any, subset: str) -> None:
    owners, index = owner._pin_state[subset][1], owner._pins[subset]["stack_index"]
    listed, offset = owners[index]
    if listed is not owner:
        raise Differs("it lists its pins in another way")
    shield(owner, subset)
    owners[index], heir._pins[subset] = (heir, offset), owner._pins.pop(subset)


def shield(owner: Any, subset: str) -> None:
    """ComfyUI would hand the pin to another layer and overwrite it, without waiting for us."""
    owner._pins[subset]["balancer_entry"][-1] = None


def this_stream(device: torch.device) -> Any:
    """For what has no pin. ComfyUI reads it from its file, on a stream that it is given."""
    handle = getattr(mm.current_stream(device), "cuda_stream", 0)
    return SimpleNamespace(cuda_stream=handle, as_context=nullcontext)
