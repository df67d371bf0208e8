"""Checks what compiling needs on this machine, and says how to mend each part."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .base import triton_release
from .base.errors import summary
from .base.interpreter import this_python
from .base.status import Word
from .store import prune

# Windows refuses paths of 260 characters. Ours take up to this many below the store.
_DEEPEST = 60
_DRIVERS = {
    "cuda": "Check the NVIDIA driver with nvidia-smi",
    "hip": "Check the AMD driver with rocminfo",
    "xpu": "Check the Intel driver with xpu-smi",
}
_TIME_TO_IMPORT, _ANSWER = 300, "Capabilities: "  # seconds; how the survey's line begins
# Loads the plugin as ComfyUI would, but on the CPU, so as to take no VRAM from a running job.
_SURVEY = f"""
import dataclasses, importlib, importlib.util, json, sys
_, comfyui, entry = sys.argv
sys.path.insert(0, comfyui)
importlib.import_module("comfy.cli_args").args.cpu = True
importlib.import_module("utils.install_util")  # later, that name would be comfy/utils.py
spec = importlib.util.spec_from_file_location("plugin", entry)
sys.modules["plugin"] = importlib.util.module_from_spec(spec)
importlib.import_module("comfy.model_management")
checks = importlib.import_module("plugin.nodes.comfyui.survey").checks()
print("\\n{_ANSWER}", json.dumps(list(map(dataclasses.astuple, checks))), flush=True)
"""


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


def examine_comfyui(folder: Path | None, checkout: Path | None) -> list[Check]:
    """Its version, and with the plugin's `checkout` the state of each capability."""
    if folder is None:
        unknown = Check("ComfyUI", State.WARNING, "none was found. Pass its folder as --comfyui")
        return [unknown] if checkout else []  # the package alone needs none
    try:
        text = (folder / "comfyui_version.py").read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        return [Check("ComfyUI", State.FAILED, f"{error.filename}: {error.strerror}")]
    version = next(iter(re.findall(r'__version__ = "(.+)"', text)), "of an unknown version")
    found = Check("ComfyUI", State.OK, f"{version}, in {folder}")
    if checkout is None:
        advice = "only the plugin can check them. Run: python custom_nodes/warmstart doctor"
        return [found, Check("capabilities", State.WARNING, advice)]
    return [found, *_capabilities(folder, checkout)]


def _capabilities(folder: Path, checkout: Path) -> list[Check]:
    """In a process of its own: ComfyUI and the plugin each have a module called `nodes`."""
    paths = str(folder), str(checkout / "__init__.py")
    command = [*this_python(), "-X", "utf8", "-c", _SURVEY, *paths]
    with tempfile.TemporaryFile() as log:  # a pipe would stay open in whatever that process starts
        try:
            status = subprocess.call(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                timeout=_TIME_TO_IMPORT,
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            detail = f"ComfyUI was not imported in {_TIME_TO_IMPORT // 60} minutes"
            return [Check("capabilities", State.FAILED, detail)]
        log.seek(0)
        lines = log.read().decode(errors="replace").strip().splitlines()
    answers = [line.removeprefix(_ANSWER) for line in lines if line.startswith(_ANSWER)]
    if not answers:
        cause = lines[-1] if lines else f"status {status}"
        advice = f"Run this with the Python that runs ComfyUI; this is {sys.executable}"
        detail = f"ComfyUI cannot be imported ({cause:.240}). {advice}"
        return [Check("capabilities", State.FAILED, detail)]
    rows = json.loads(answers[-1])
    return [Check(name, State(state), detail) for name, state, detail in rows]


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
    if toolchain.needs_c_tools(device):
        checks += [_check("compiler", toolchain.missing_compiler(device), "found")]
        checks += [_check("Python headers", toolchain.missing_headers(), "found")]
    return checks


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
