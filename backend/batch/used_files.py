"""The models and pictures that jobs name, each with a stamp that changes when the file does."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from ..base.checksum import digest
from .graph.media import LocalFile

_MODELS = (
    ".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pt2", ".pth", ".bin", ".pkl", ".onnx",
)  # fmt: skip
_EMBEDDING = re.compile(r"embedding:([^\s,:()]+)")
_PIECES, _PIECE = 512, 8192  # bytes
_LONGEST_HEADER = 10**8  # that the safetensors format allows


class Source(Protocol):
    """A ComfyUI. Each method gives None if it has no such file."""

    def model_stamp(self, name: str) -> str | None: ...
    def input_stamp(self, name: str) -> str | None: ...


class UsedFiles:
    """A file that has gone keeps its last stamp, so that what was made of it still counts."""

    def __init__(self, source: Source, earlier: Mapping[str, str]) -> None:
        self._source, self._earlier = source, earlier
        self._now: dict[str, str | None] = {}
        self._inputs: dict[Path | str, str | None] = {}

    def of_input(self, name: str) -> str | None:
        return self._input_now(name) or self._earlier.get(f"input {name}")

    def is_missing(self, name: str) -> bool:
        """About an input file."""
        return self._input_now(name) is None

    def _input_now(self, name: str) -> str | None:
        # Two folders may each have a file of that name, and so may ComfyUI.
        if (place := name.path if isinstance(name, LocalFile) else name) not in self._inputs:
            found = self._source.input_stamp(name) if place is name else _local_stamp(Path(place))
            self._inputs[place] = found
            self._now.setdefault(f"input {name}", found)
        return self._inputs[place]

    def of_models(self, value: Any) -> list[str]:
        """Of those that an input's value names."""
        if isinstance(value, dict):
            return [found for part in value.values() for found in self.of_models(part)]
        if not isinstance(value, str):
            return []
        names = [value] if value[-12:].lower().endswith(_MODELS) else []
        for name in _EMBEDDING.findall(value) if "embedding:" in value else ():
            names += [name + suffix for suffix in ("", ".safetensors", ".pt", ".bin")]
        return names and list(filter(None, map(self._of_model, names)))

    def _of_model(self, name: str) -> str | None:
        if (key := f"model {name}") not in self._now:
            self._now[key] = self._source.model_stamp(name)
        return self._now[key] or self._earlier.get(key)

    def stamps(self) -> dict[str, str]:
        return {**self._earlier, **{key: now for key, now in self._now.items() if now}}

    def replaced(self, kind: str) -> list[str]:
        """The names of each `model` or `input` that is not what it was in the last run."""
        keys = (key for key, now in self._now.items() if now and self._earlier.get(key, now) != now)
        return [key.partition(" ")[2] for key in keys if key.startswith(kind)]


def stamp(data: bytes) -> str:
    return digest(data)[:16]


def _local_stamp(path: Path) -> str | None:
    try:
        return stamp(path.read_bytes())
    except OSError:
        return None


def sampled_stamp(path: Path) -> str:
    """Of its size, of pieces from all over it, and of one from each tensor.

    Models are too large to read each time. Unlike a date, it is the same for a copy.
    """
    with path.open("rb") as file:
        starts = _tensor_starts(file)
        size, pieces = file.seek(0, os.SEEK_END), []
        starts |= {*range(0, size, max(size // _PIECES, _PIECE)), max(size - _PIECE, 0)}
        for start in sorted(start for start in starts if 0 <= start < size):
            file.seek(start)
            pieces.append(file.read(_PIECE))
    return stamp(b"".join([b"%d" % size, *pieces]))


def _tensor_starts(file: BinaryIO) -> set[int]:
    """Empty unless it is a safetensors file."""
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(length)) if length <= _LONGEST_HEADER else {}
        tensors = (it for name, it in header.items() if name != "__metadata__")
        return {8 + length + int(tensor["data_offsets"][0]) for tensor in tensors}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()
