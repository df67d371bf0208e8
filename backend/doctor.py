"""Checks what compiling needs on this machine, and says how to mend each part."""

import importlib.metadata
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .base import triton_release
from .base.errors import summary
from .base.status import Word
from .store import prune

# Windows refuses paths of 260 characters. Ours take up to this many below the store.
_DEEPEST = 60
_DRIVERS = {
    "cuda": "Check the NVIDIA driver with nvidia-smi",
    "hip": "Check the AMD driver with rocminfo",
    "xpu": "Check the Intel driver with xpu-smi",
}


class State(Word):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


@dataclass
class Check:
    name: str
    state: State
    detail: str


def examine(store: Path | None) -> list[Check]:
    return [*_software(), _store(store)]


def _software() -> list[Check]:
    try:
        import torch

        from .torchutil import devices, toolchain
    except Exception as error:  # a broken install fails in any way at all
        advice = f"Run this with the Python that runs ComfyUI; this is {sys.executable}"
        return [Check("torch", State.FAILED, f"it cannot be imported ({summary(error)}). {advice}")]

    checks = [_check("torch", toolchain.torch_problem(), str(torch.__version__))]
    device = next(iter(devices.accelerators()), torch.device("cpu"))
    if device.type == "cpu":
        causes = (text for build, text in _DRIVERS.items() if getattr(torch.version, build, None))
        cause = next(causes, "This torch is built for none; install yours from pytorch.org")
        detail = f"none was found, so models run on the CPU. {cause}"
        checks += [Check("GPU", State.WARNING, detail)]
    elif reason := toolchain.missing_backend(device):
        detail = f"{devices.name(device)}: models run uncompiled, since {reason}"
        return [*checks, Check("GPU", State.WARNING, detail)]
    else:
        checks += [Check("GPU", State.OK, devices.name(device))]
    if device.type in toolchain.NEED_TRITON:
        mismatch = _triton_mismatch() if torch.version.cuda else None  # other builds bring theirs
        checks += [_check("Triton", toolchain.missing_triton() or mismatch, "installed")]
    return [
        *checks,
        _check("compiler", toolchain.missing_compiler(device), "found"),
        _check("Python headers", toolchain.missing_headers(), "found"),
    ]


def _check(name: str, problem: str | None, otherwise: str) -> Check:
    return Check(name, State.FAILED, problem) if problem else Check(name, State.OK, otherwise)


def _triton_mismatch() -> str | None:
    try:
        requirements = importlib.metadata.requires("torch") or []
        installed = importlib.metadata.version(triton_release.PACKAGE)
        return triton_mismatch(requirements, installed, importlib.metadata.version("torch"))
    except importlib.metadata.PackageNotFoundError:
        return None


def triton_mismatch(
    torch_requires: list[str], installed: str, torch_version: str = ""
) -> str | None:
    """Each torch is built for one minor release of Triton."""
    wanted = triton_release.wanted(torch_version, torch_requires)
    if wanted and installed.split(".")[:2] != wanted.split("."):
        command = f'pip install "{triton_release.PACKAGE}=={wanted}.*"'
        return f"this torch needs Triton {wanted}, not {installed}. Run: {command}"
    return None


def _store(root: Path | None) -> Check:
    if root is None:
        return Check("store", State.WARNING, "its folder is not known. Pass --store")
    elsewhere = "WARMSTART_CACHE_DIR picks another folder"
    try:
        prune.limit()
        nearest = next(folder for folder in (root, *root.parents) if os.path.lexists(folder))
        tempfile.TemporaryFile(dir=nearest).close()
    except ValueError as error:
        return Check("store", State.FAILED, str(error))
    except OSError as error:
        detail = f"{root} cannot be written ({error.strerror}), so new code is not kept"
        return Check("store", State.WARNING, f"{detail}. {elsewhere}")
    if sys.platform == "win32" and len(str(root)) + _DEEPEST >= 260:
        return Check("store", State.WARNING, f"{root} is too long a path for Windows. {elsewhere}")
    return Check("store", State.OK, str(root))
