"""Shared by the tests, the benchmarks and the demo: a real ComfyUI and seeded model files."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
#: The folder with checkouts of other people's node packs.
PACK_FOLDER = Path(os.environ.get("COMFYUI_PACKS", "")).absolute()


def comfyui_path() -> Path:
    path = Path(os.environ.get("COMFYUI_PATH") or CHECKOUT / ".dev" / "ComfyUI").resolve()
    if not (path / "main.py").exists():
        raise RuntimeError(f"No ComfyUI at {path}. Run `python dev.py setup` or set COMFYUI_PATH.")
    return path


def comfyui_version() -> str:
    return (comfyui_path() / "comfyui_version.py").read_text().split('"')[1]


def load_plugin() -> None:
    """Import the checkout as `plugin`, as ComfyUI would. That makes `warmstart` importable."""
    if "plugin" not in sys.modules:
        spec = importlib.util.spec_from_file_location("plugin", CHECKOUT / "__init__.py")
        sys.modules["plugin"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["plugin"])
        importlib.import_module("plugin.nodes")


def import_comfyui(cpu: bool = True) -> None:
    """Make `comfy` importable in this process."""
    if "comfy.cli_args" not in sys.modules:
        sys.path.insert(0, str(comfyui_path()))
        importlib.import_module("comfy.cli_args").args.cpu = cpu
        # Later, `utils` would mean comfy/utils.py, since ComfyUI adds that folder to the path.
        importlib.import_module("utils.install_util")
