"""Installs requirements.txt, with the Triton that the installed torch is built for.

Run it with ComfyUI's Python. ComfyUI-Manager runs it by itself. It never changes torch.
"""

import importlib.metadata
import importlib.util
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def requirements(torch_version: str, torch_requires: list[str], for_nvidia: bool) -> list[str]:
    if not for_nvidia:  # AMD's and Intel's torch bring a Triton that this one would overwrite
        return []
    release = runpy.run_path(str(HERE / "backend" / "base" / "triton_release.py"))["wanted"](
        torch_version, torch_requires
    )
    wanted = []
    for line in (HERE / "requirements.txt").read_text(encoding="utf-8").splitlines():
        name, _, marker = line.partition(";")
        if name.startswith("triton") and release is not None:
            wanted.append(f"{name}=={release}.*;{marker}")
        elif line and not line.startswith("#"):
            wanted.append(line)
    return wanted


def or_earlier(wanted: list[str]) -> list[str]:
    return [re.sub(r"==(\d+\.\d+)\.\*", r"<=\1.999", line) for line in wanted]


def main() -> int:
    try:
        import torch
    except ImportError:
        print(f"{sys.executable} has no torch. Run this with the Python that runs ComfyUI.")
        return 1
    requires = importlib.metadata.requires("torch") or []
    wanted = requirements(torch.__version__, requires, torch.version.cuda is not None)
    if not wanted:
        print("This torch is not built for NVIDIA GPUs, so Warmstart needs nothing installed.")
        return 0
    this_python = runpy.run_path(str(HERE / "backend" / "base" / "interpreter.py"))["this_python"]
    command = [*this_python(), "-m", "pip", "install"]
    if importlib.util.find_spec("pip") is None and (uv := shutil.which("uv")):
        command = [uv, "pip", "install", "--python", sys.executable]
    status = subprocess.run([*command, *wanted]).returncode
    if status and sys.platform == "win32" and (earlier := or_earlier(wanted)) != wanted:
        print(
            "That Triton may not be out for Windows yet. Trying the latest before it.", flush=True
        )
        status = subprocess.run([*command, "--upgrade", *earlier]).returncode
    return status


if __name__ == "__main__":
    sys.exit(main())
