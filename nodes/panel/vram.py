"""Reads each device's memory for the panel, and never calls CUDA beside a running job."""

import functools
import math
import os
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import comfy.model_management as mm
import psutil
import torch

from warmstart.torchutil import devices

from ..comfyui.jobs import between_jobs

_HISTORY = 120  # readings
_STALE = 3.0  # seconds
_UNKNOWN = "The rest is not known while a job runs, or on an unused card."
_BY_TORCH = "By torch's count, so ComfyUI's own CUDA context is among the other processes."


class Card(NamedTuple):
    device: torch.device
    name: str
    total: int
    uuid: str


class Reading(NamedTuple):
    """Bytes. None is not known."""

    total: int
    free: int | None
    own: int | None  # of ComfyUI and our compile processes
    note: str = ""


def split(reading: Reading, weights: int, kept: int) -> dict[str, int] | None:
    """Parts that add up to the total, though the counts were not taken at one moment."""
    if reading.free is None:
        return None
    parts, left = {}, max(reading.total - reading.free, 0)
    wanted = {"weights": weights, "warmstart": kept}
    if reading.own is not None:
        wanted["reserved"] = reading.own - weights - kept
    for name, size in wanted.items():
        parts[name] = min(max(size, 0), left)
        left -= parts[name]
    parts["unknown" if reading.own is None else "others"] = left
    return parts | {"free": reading.total - sum(parts.values())}


class Gauges:
    def __init__(self) -> None:
        """It asks the driver for the cards, so no job may be running."""
        self.cards = _cards()
        self._history: dict[torch.device, deque[int | None]] = {}
        self._peaks: dict[torch.device, int] = {}
        self._last = 0.0

    def read(self, kept: Mapping[str, int], workers: list[int]) -> list[dict[str, Any]]:
        """`kept` is our optional memory by device, and `workers` the compile processes."""
        if time.monotonic() - self._last > _STALE:  # no panel was open
            self._history.clear()
        self._last, pids = time.monotonic(), {os.getpid(), *workers}
        if not self.cards:
            return [self._describe(torch.device("cpu"), "RAM", _ram(pids), kept)]
        return [self._describe(c.device, c.name, _vram(c, pids), kept) for c in self.cards]

    def _describe(
        self, device: torch.device, name: str, reading: Reading, kept: Mapping[str, int]
    ) -> dict[str, Any]:
        parts = split(reading, _weights(device)[0], kept.get(str(device), 0))
        used = None if parts is None else reading.total - parts["free"]
        history = self._history.setdefault(device, deque(maxlen=_HISTORY))
        history.append(used)
        self._peaks[device] = max(self._peaks.get(device, 0), used or 0)
        return {
            "device": str(device),
            "name": name,
            "total": reading.total,
            "parts": parts,
            "peak": self._peaks[device],
            "history": list(history),
            "note": reading.note,
        }


def _cards() -> list[Card]:
    """The GPUs of ComfyUI's kind that have memory of their own."""
    if (kind := mm.get_torch_device().type) == "cpu":
        return []
    return [
        Card(device, gpu.name, gpu.total_memory, str(getattr(gpu, "uuid", "")))
        for device in devices.accelerators()
        if device.type == kind and hasattr(gpu := devices.properties(device), "total_memory")
    ]


def _weights(device: torch.device) -> tuple[int, int]:
    """All weights on a device, and those that dynamic VRAM keeps outside torch's allocator."""
    patchers = [entry.model for entry in list(mm.current_loaded_models) if entry.device == device]
    distinct = {id(patcher.model): patcher for patcher in patchers if patcher is not None}.values()
    everything = int(sum(patcher.loaded_size() for patcher in distinct))
    return everything, everything - int(sum(p.model.model_loaded_weight_memory for p in distinct))


def _ram(pids: set[int]) -> Reading:
    own = 0
    for pid in pids:
        with suppress(psutil.Error):
            own += psutil.Process(pid).memory_info().rss
    memory = psutil.virtual_memory()
    return Reading(memory.total, memory.available, own)


def _vram(card: Card, pids: set[int]) -> Reading:
    """NVML does not count by process on Windows or in a container, and may be absent."""
    reading, device = _from_nvml(card, pids), card.device
    if reading.own is not None:
        return reading
    with between_jobs() as idle:
        reserved = devices.reserved_bytes(device) if idle else 0
        # Asking an unused card would cost VRAM.
        in_use = idle and (reserved or device == mm.get_torch_device())
        free = devices.free_bytes(device) if in_use else math.inf
    if math.isinf(free):
        return reading._replace(note=_UNKNOWN)
    free = int(free) if reading.free is None else reading.free
    return Reading(card.total, free, reserved + _weights(device)[1], _BY_TORCH)


def _from_nvml(card: Card, pids: set[int]) -> Reading:
    """NVML is no part of CUDA, so any thread may ask it at any time."""
    reading = Reading(card.total, None, None)
    if (nvml := _nvml()) is not None:
        with suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{card.uuid}")
            reading = reading._replace(free=nvml.nvmlDeviceGetMemoryInfo(handle).free)
            users = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
            sizes = {user.pid: user.usedGpuMemory or 0 for user in users if user.pid in pids}
            if sizes.get(os.getpid()):
                reading = reading._replace(own=sum(sizes.values()))
    return reading


@functools.cache
def _nvml() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # it is optional, and needs NVIDIA's driver
        return None
    return pynvml
