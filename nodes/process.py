"""What a ComfyUI process has one of. Each is made on first use, so that start-up stays quick."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import comfy.model_management
import folder_paths
import torch

from warmstart.base.options import comfyui_store, store_override
from warmstart.torchutil import devices

from .comfyui.compat import Capability, capabilities
from .feed import Feed
from .jobs import Errands

if TYPE_CHECKING:
    from warmstart.runtime.engine import Engine

    from .board import Board
    from .custody import Custody
    from .lora_cache import LoraCache
    from .overview import Overview
    from .reuse import LastLoads

_Made = TypeVar("_Made")


def _once(make: Callable[[], _Made]) -> Callable[[], _Made]:
    lock, cached = threading.Lock(), functools.cache(make)

    @functools.wraps(make)
    def get() -> _Made:
        with lock:  # the server's threads and the sampler's may both be first
            return cached()

    return get


def store_folder() -> Path:
    return store_override() or _default_folder().absolute()


def _default_folder() -> Path:
    if hasattr(folder_paths, "get_system_user_directory"):
        return Path(folder_paths.get_system_user_directory("warmstart"))
    return comfyui_store(Path(folder_paths.get_user_directory()))  # an old ComfyUI


@_once
def engine() -> "Engine":
    from warmstart.runtime.engine import Engine

    return Engine(store_folder())


@_once
def loras() -> "LoraCache":
    from .lora_cache import LoraCache

    return LoraCache()


@_once
def last_loads() -> "LastLoads":
    from .reuse import LastLoads

    return LastLoads()


@_once
def custody() -> "Custody":
    from .custody import Custody

    def forget() -> None:
        loras().clear()
        last_loads().clear()

    return Custody(engine(), forget)


def enlist(device: torch.device) -> None:
    """Call it after anything was kept. That goes at once if ComfyUI could not ask for it."""
    capabilities.attempt(Capability.KEEPING, lambda: custody().enlist(device), None)
    if not capabilities.is_on(Capability.KEEPING):
        engine().release_all(device)


@_once
def board() -> "Board":
    from .board import Board

    return Board()


@_once
def overview() -> "Overview":
    from .overview import Overview

    return Overview()


@_once
def feed() -> Feed:
    return Feed(lambda panel: overview().read(panel))


@_once
def errands() -> Errands:
    return Errands()


class Card(NamedTuple):
    device: torch.device
    name: str
    total: int
    uuid: str


@_once
def cards() -> list[Card]:
    """The GPUs of ComfyUI's kind that have memory of their own. Its first call asks the driver."""
    if (kind := comfy.model_management.get_torch_device().type) == "cpu":
        return []
    return [
        Card(device, gpu.name, gpu.total_memory, str(getattr(gpu, "uuid", "")))
        for device in devices.accelerators()
        if device.type == kind and hasattr(gpu := devices.properties(device), "total_memory")
    ]
