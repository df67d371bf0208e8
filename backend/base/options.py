"""What a user can choose: when to compile, the precision, and which optimisations to leave out."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

OnMiss = Literal["compile", "eager", "stop"]
WHEN = ("auto", "before_sampling", "background")
PRECISIONS = ("default", "fp8", "int8")
FUSIONS = ("geglu", "gelu", "int8", "norms", "qkv", "rope", "sums")
PARTS = (
    "regions", "kernels", "attention", "graphs", "copies", "reuse", "prompts", "switch",
    "streaming", *FUSIONS
)  # fmt: skip
#: Set for the workers of a batch, which must all give the same pictures.
SAME_BITS = "WARMSTART_SAME_BITS"


@dataclass(frozen=True)
class Options:
    background: bool = False
    disabled: frozenset[str] = frozenset()
    on_miss: OnMiss = "compile"  # what a block does if the store has no code for it
    precision: str = "default"

    @classmethod
    def resolve(
        cls, when: str = "auto", default: str = "background", precision: str = "default"
    ) -> "Options":
        """Combine a node's choice with `WARMSTART_WHEN` and `WARMSTART_DISABLE`."""
        source = "when"
        if when == "auto":
            source = "WARMSTART_WHEN"
            when = os.environ.get(source, "").strip().lower() or "auto"
        _require(source, when, WHEN)
        _require("precision", precision, PRECISIONS)
        disabled = os.environ.get("WARMSTART_DISABLE", "").lower().replace(",", " ").split()
        for part in disabled:
            _require("WARMSTART_DISABLE", part, PARTS)
        when = default if when == "auto" else when
        return cls(when == "background", frozenset(disabled), precision=precision)

    @property
    def narrows(self) -> bool:
        """Whether blocks run on 8-bit copies of the host's weights."""
        return self.precision != "default"

    def uses(self, part: str) -> bool:
        return part not in self.disabled


def store_override() -> Path | None:
    return path_in("WARMSTART_CACHE_DIR")


def path_in(variable: str) -> Path | None:
    # A `set NAME="..."` line in a Windows batch file keeps its quotes.
    chosen = os.environ.get(variable, "").strip().strip('"')
    return Path(chosen).expanduser().absolute() if chosen else None


def comfyui_store(user_folder: Path) -> Path:
    """Where ComfyUI puts the system user "warmstart"."""
    return user_folder / "__warmstart"


def user_store() -> Path:
    """Where the engine keeps its store outside ComfyUI."""
    variable = "LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or Path.home() / ".cache", "warmstart")


def _require(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"Warmstart: {name} is {value!r}. Use one of: {', '.join(choices)}.")
