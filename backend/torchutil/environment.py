"""The environment that compiled code is valid in, as readable facts."""

import functools
import importlib.metadata
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from ..base.checksum import digest
from . import devices, precision

# These packages decide what a stored graph means, or which guards it was given.
_ENGINE = (
    "base", "compiler", "guards", "host", "kernels", "model", "ops", "regions", "torchutil",
    "weights",
)  # fmt: skip


def of(device: torch.device, host_version: str) -> dict[str, str]:
    software = {"Warmstart engine": _engine_version(), "host adapter": host_version}
    return {**machine(device), **software, **_features(device), **dict(precision.flags())}


@functools.cache
def local_machines() -> list[dict[str, str]]:
    """What is known of each device here without a host: all but its adapter and precision flags."""
    engine = {"Warmstart engine": _engine_version()}
    here = (*devices.accelerators(), torch.device("cpu"))
    return [machine(device) | engine | _features(device) for device in here]


def misfit(built: Mapping[str, str]) -> str | None:
    """Why no device here can use code that was built in this environment, if none can."""
    alike = [now for now in local_machines() if ("GPU" in now) == ("GPU" in built)]
    if not alike:
        return f"built for the GPU {built['GPU']}, and this machine has none"
    misses = [first_difference({n: built[n] for n in now if n in built}, now) for now in alike]
    return misses[0] if all(misses) else None


def first_difference(built: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    for name in {**now, **built}:
        if built.get(name) != now.get(name):
            return f"built with {name} {built.get(name)}, this is {now.get(name)}"
    return None


@functools.cache
def source_digest(*files: Path | str | None) -> str:
    """It ignores line endings, and the file of a module that has none."""
    found = [Path(file) for file in files if file and os.path.isfile(file)]
    return digest(b"".join(file.read_bytes().replace(b"\r\n", b"\n") for file in found))[:12]


@functools.cache
def _engine_version() -> str:
    here = Path(__file__).parents[1]
    files = (file for name in _ENGINE for file in sorted((here / name).rglob("*.py")))
    return source_digest(*files)


@functools.cache
def machine(device: torch.device) -> dict[str, str]:
    facts = {
        "torch": str(torch.__version__),
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "OS": f"{platform.system()} {platform.machine()}",
    }
    if device.type == "cpu":
        return facts | {"CPU": torch.backends.cpu.get_cpu_capability()}
    facts["GPU"] = devices.name(device)
    if device.type == "cuda":
        facts["CUDA"] = str(torch.version.cuda or torch.version.hip)
    return facts | {"Triton": triton_version()}


@functools.cache
def _features(device: torch.device) -> dict[str, str]:
    """Code for a CPU is stored as machine code, which may use any instruction that this one has."""
    if device.type != "cpu":
        return {}
    present = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    return {"CPU features": digest(" ".join(present))[:12]}


@functools.cache
def triton_version() -> str:
    vendors = (f"{old}triton-{kind}" for kind in ("rocm", "xpu") for old in ("", "pytorch-"))
    for name in ("triton", "triton-windows", *vendors):
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "none"
