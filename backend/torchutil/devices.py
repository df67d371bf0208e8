"""Asks any kind of device about its memory, frees it, and waits for it.

CUDA, which includes ROCm, is asked directly: that is quicker, and `torch.accelerator` stops
meaning CUDA once a vendor's plug-in is imported. Most of these call the driver, and so can void
another thread's capture.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_UNANSWERED = RuntimeError  # what torch raises for a question that a backend does not implement


def accelerators() -> list[torch.device]:
    """Every device here that works, apart from the CPU."""
    other = torch.accelerator.current_accelerator()
    kinds = dict.fromkeys(["cuda", other.type] if other else ["cuda"])
    return [
        torch.device(kind, index)
        for kind in kinds
        if getattr(torch, kind).is_available()
        for index in range(getattr(torch, kind).device_count())
    ]


def is_nvidia(device: torch.device) -> bool:
    """ROCm's devices are named "cuda" too."""
    return device.type == "cuda" and torch.version.cuda is not None


def properties(device: torch.device) -> Any:
    """Its `name` and `total_memory`, or None if its backend does not tell them."""
    ask = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    return ask(device) if ask else None


def name(device: torch.device) -> str:
    found = properties(device)
    if device.type == "cuda":
        return f"{found.name} (compute {found.major}.{found.minor})"
    return str(getattr(found, "name", device.type))


def indexed(device: torch.device) -> torch.device:
    """The device that a name without a number stands for."""
    if device.index is None and device.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    if device.index is None and _is_accelerator(device):
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def select(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif _is_accelerator(device):
        torch.accelerator.set_device_index(device)


@functools.cache
def driver() -> Any:
    """NVIDIA's library, or AMD's under NVIDIA's names."""
    return torch.cuda._utils._get_gpu_runtime_library()


def check(status: int) -> None:
    """Raises what a function of the `driver` has returned, unless that is success."""
    torch.cuda._utils._check_cuda(status)


@contextmanager
def context_of(device: torch.device) -> Iterator[None]:
    """Inside it, the `driver` works on that GPU for this thread."""
    with torch.cuda.device(device):
        torch.cuda.mem_get_info(device)  # CUDA's runtime binds a thread to a context on first use
        yield


def current_stream(index: int) -> int:
    """That GPU's, as the `driver` takes it."""
    return torch._C._cuda_getCurrentRawStream(index)


def free_bytes(device: torch.device) -> float:
    """By the driver's count, for all processes. Infinite where there is no such count."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if _is_accelerator(device):
        with suppress(_UNANSWERED):
            return torch.accelerator.get_memory_info(indexed(device))[0]
    return math.inf


def reserved_bytes(device: torch.device) -> int:
    """All that torch's allocator holds."""
    return _allocator_bytes(device, "reserved_bytes")[0]


def cached_bytes(device: torch.device) -> int:
    """The part of that which no tensor uses."""
    reserved, active = _allocator_bytes(device, "reserved_bytes", "active_bytes")
    return max(reserved - active, 0)


def _allocator_bytes(device: torch.device, *names: str) -> list[int]:
    if device.type == "cuda":
        if stats := torch.cuda.memory.memory_stats_as_nested_dict(device):
            return [stats[name]["all"]["current"] for name in names]
    elif _is_accelerator(device):
        with suppress(_UNANSWERED):
            stats = torch.accelerator.memory_stats(indexed(device))
            return [stats.get(f"{name}.all.current", 0) for name in names]
    return [0] * len(names)


def empty_cache(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif _is_accelerator(device):
        with suppress(_UNANSWERED):
            torch.accelerator.empty_cache()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif _is_accelerator(device):
        with suppress(_UNANSWERED):
            torch.accelerator.synchronize(device)


def _is_accelerator(device: torch.device) -> bool:
    found = None if device.type == "cpu" else torch.accelerator.current_accelerator()
    return found is not None and found.type == device.type


def stall(milliseconds: float) -> None:
    """Keep the GPU busy, so that what is queued next runs without waiting for its launches."""
    torch.cuda._sleep(int(milliseconds * 2e6))
