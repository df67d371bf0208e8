"""Finds out what is missing for compiling on a device, in words that say how to mend it."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from ..base.triton_release import PACKAGE
from . import devices, internals

OLDEST_TORCH = "2.11"
NEED_TRITON = ("cuda", "xpu")


def torch_problem() -> str | None:
    if torch.__version__ < OLDEST_TORCH:  # a TorchVersion, which compares as a version
        return f"torch {torch.__version__} is too old. Install torch {OLDEST_TORCH} or later"
    return internals.problem()


def missing(device: torch.device) -> str | None:
    if reason := missing_backend(device):
        return reason
    triton = missing_triton() if device.type in NEED_TRITON else None
    return triton or (missing_c_tools(device) if needs_c_tools(device) else None)


def needs_c_tools(device: torch.device) -> bool:
    """Triton builds a C module to reach a GPU. We reach NVIDIA's through the driver alone."""
    return not devices.is_nvidia(device)


def missing_c_tools(device: torch.device) -> str | None:
    """What Inductor lacks to run code on the device by itself."""
    return missing_compiler(device) or missing_headers()


def missing_for_kernels(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"Warmstart's own kernels are not written for {device.type} devices"
    return missing(device)


def missing_backend(device: torch.device) -> str | None:
    """Why torch itself cannot compile for this kind of device, whatever else is installed."""
    if device.type == "cpu" or device.type in NEED_TRITON:
        return None
    if device.type == "mps":
        return "torch's compiler for mps devices is only a prototype"
    # This is how a vendor's plug-in offers Inductor a compiler.
    if hasattr(getattr(torch, device.type, None), "Scheduling"):
        return None
    return f"this torch has no compiler for {device.type} devices"


def missing_triton() -> str | None:
    if importlib.util.find_spec("triton") is not None:
        return None
    if torch.version.cuda is None:  # the usual package serves only NVIDIA's builds
        return "Triton is not installed. Install torch again, with the Triton that comes with it"
    return f"Triton is not installed. Install the {PACKAGE} release that matches your torch"


def missing_compiler(device: torch.device) -> str | None:
    if device.type == "cpu":
        default = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
        compiler = os.environ.get("CXX", default)
        if shutil.which(compiler) is None:
            return f"no C++ compiler was found ({compiler}). Install one to compile for the CPU"
    elif sys.platform != "win32":  # triton-windows brings its own C compiler
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            return f"Triton needs a C compiler, and {compilers[0]} was not found. Install it"
    return None


def missing_headers() -> str | None:
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or ""
    if any(Path(folder, "Python.h").exists() for folder in folders):
        return None
    remedy = "Install them (python3-dev on Debian)"
    if sys.platform == "win32":  # as in ComfyUI's portable build
        remedy = "Copy the include and libs folders of a full Python of this version beside it"
    return f"Python's header files are missing. {remedy}"
