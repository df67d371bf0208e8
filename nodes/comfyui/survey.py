"""Finds out for `warmstart doctor` which capabilities a ComfyUI offers, without any model.

It imports the files that make up each one, looks for every name of ComfyUI's that they use, and
runs the trials that need no GPU. The others run when a job first needs them.
"""

import ast
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from warmstart.doctor import Check, State

from . import compat
from .compat import Capability

_NODES, _PACKAGE = Path(__file__).parents[1], __name__.rsplit(".", 2)[0]
_HOST = re.compile(r"(comfy|comfy_execution)(\.|$)")


class Parts(NamedTuple):
    files: str  # below nodes/
    trial: str = ""  # as `resolve_name` takes it


PARTS = {
    Capability.SAMPLING: Parts("attach/sampler host/code"),
    Capability.APPROXIMATING: Parts("attach/approximate"),
    Capability.CONTROLNET: Parts("attach/controlnet"),
    Capability.VAE: Parts("attach/vae attach/vae_proxy attach/vae_regions attach/vae_tiles"),
    Capability.BORROWING: Parts("weights/casts", "weights.casts:_try_borrowing"),
    Capability.PINNING: Parts("weights/pinning weights/casts"),
    Capability.BLOCK_UPLOADS: Parts("weights/uploads", "comfyui.compat:try_ending_a_prefetch"),
    Capability.STREAMING: Parts("weights/offloaded weights/pins weights/slotted"),
    Capability.FORMATS: Parts("weights/formats weights/patches", "weights.patches:_try"),
    Capability.SKIPPING: Parts("weights/reload"),
    Capability.SWITCHING: Parts("lora/refill weights/reload"),
    Capability.LORA_FILES: Parts(
        "lora/apply lora/cache lora/files lora/match", "lora.apply:try_reading"
    ),
    Capability.KEEPING: Parts("attach/kept_memory"),
    Capability.MAKING_ROOM: Parts("host/memory"),
    Capability.RECORDING: Parts("host/allocations comfyui/recording"),
    Capability.PROMPTS: Parts("attach/prompts"),
    Capability.BACKGROUND: Parts("host/background"),
    Capability.PROGRESS: Parts("comfyui/jobs comfyui/progress"),
    Capability.CANCELLING: Parts("host/jobs"),
}


def checks() -> list[Check]:
    if problem := compat.problem():
        return [Check("capabilities", State.FAILED, f"none works, since {problem}")]
    return [_check(capability) for capability in Capability]


def _check(capability: Capability) -> Check:
    name, parts = f"capability {capability.name.lower().replace('_', ' ')}", PARTS[capability]
    try:
        for file in files_of(capability):
            importlib.import_module(f".{file.parent.name}.{file.stem}", _PACKAGE)
            for used in names_in(file.read_text(encoding="utf-8")):
                resolve_name(used)
        if parts.trial:
            resolve_name(f"{_PACKAGE}.{parts.trial}")()
    except Exception as error:
        return Check(name, State.WARNING, f"off, so {capability.value}: {compat.explain(error)}")
    return Check(name, State.OK, "on, and tried" if parts.trial else "on")


def files_of(capability: Capability) -> list[Path]:
    return [_NODES / f"{name}.py" for name in PARTS[capability].files.split()]


def names_in(source: str) -> Iterator[str]:
    """The dotted paths of what it takes from ComfyUI. One may go on into a class's attributes."""
    tree, aliases = ast.parse(source), dict[str, str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for it in (it for it in node.names if _HOST.match(it.name)):
                top = it.name.partition(".")[0]
                aliases[it.asname or top] = it.name if it.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level and _HOST.match(node.module or ""):
            aliases |= {it.asname or it.name: f"{node.module}.{it.name}" for it in node.names}
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        first, _, rest = ("" if node in inner else _dotted(node)).partition(".")
        if first in aliases:
            yield f"{aliases[first]}.{rest}".rstrip(".")


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
