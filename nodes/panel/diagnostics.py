"""The report for a bug tracker. It is built from chosen fields, so no prompt can be in it."""

import os
import platform
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import folder_paths

from warmstart import __version__
from warmstart.torchutil import toolchain

from ..comfyui import compat
from ..comfyui.services import store_folder
from .state import Panel, status

# Folders may have spaces in their names, so a path goes on for as long as a separator follows.
_PATH = re.compile(
    r"""(?:<path>|\b[A-Za-z]:[\\/]|\\\\|(?<![\w.:/])~?/(?=\S))(?:[^\n"]*[\\/](?=\S))?[^\s"',)]*"""
)
_MODEL_FILE = re.compile(r"""(?<![^\s"'])[^\s"']+\.(?:safetensors|sft|ckpt|pt|pth|gguf|bin)\b""")
# `_PATH` can take quadratic time, and a search holds up the server even from another thread.
_LONGEST_TEXT, _MOST_ENTRIES = 2000, 200


def report(panel: Panel) -> dict[str, Any]:
    now = {} if toolchain.torch_problem() else status()
    checks, store = panel.checks(), panel.store()
    if entries := store.get("entries"):
        store = store | {"entries": entries[:_MOST_ENTRIES], "all entries": len(entries)}
    facts = {
        "Warmstart": __version__,
        "ComfyUI": compat.version(),
        "Python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cards": [{"name": card.name, "bytes": card.total} for card in panel.gauges.cards],
        "dynamic VRAM": getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False),
        "checks": checks,
        **{name: now.get(name) for name in ("counters", "compiles", "messages", "attention")},
        "models": [{k: v for k, v in m.items() if k != "file"} for m in now.get("models", ())],
        "store": {name: value for name, value in store.items() if name != "store"},
    }
    folders = [store_folder(), Path.home(), folder_paths.base_path, sys.prefix]
    names = [*folder_paths.get_filename_list("loras"), *now.get("loras", {}).get("ready", ())]
    return dict(scrub(facts, map(str, folders), names))


def scrub(data: Any, folders: Iterable[str], names: Iterable[str]) -> Any:
    """`data` with no path and no model's file name in any of its texts."""
    known = {folder: "<path>" for folder in folders if Path(folder).name}
    by_suffix = defaultdict(list)  # there may be thousands, and few texts have any
    for name in names:
        by_suffix[os.path.splitext(name)[1]].append(name)

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {clean(key): clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item) for item in value]
        if not isinstance(value, str):
            return value
        if len(value) > _LONGEST_TEXT:  # cut off, a file's name would not be recognised
            return f"<{len(value):,} characters>"
        files = (name for suffix, group in by_suffix.items() if suffix in value for name in group)
        for text in sorted([*known, *filter(value.__contains__, files)], key=len, reverse=True):
            value = value.replace(text, known.get(text, "<file>"))
        return _MODEL_FILE.sub("<file>", _PATH.sub("<path>", value))

    return clean(data)
