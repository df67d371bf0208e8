"""Keeps the most recent LoRAs in RAM, read, matched and ready to upload."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import comfy.lora_convert
import comfy.model_management as mm
import psutil
from torch import nn

from ..comfyui.compat import CHANGES
from ..comfyui.file_changes import stamp
from . import files, match

MAX_LORAS = 16
_MAX_BYTES, _MAX_SHARE_OF_RAM = 8 * 2**30, 0.1

KeyMapper = Callable[[nn.Module, dict[str, Any]], dict[str, Any]]


class Lora:
    def __init__(self, path: Path, name: str) -> None:
        self.name, self.stamp = name, stamp(path)
        content, self.buffer, self.metadata = files.read(path, name)
        self.content: dict[str, Any] = comfy.lora_convert.convert_lora(content)
        self.pinned = False
        self._fits: weakref.WeakKeyDictionary[nn.Module, match.Fit] = weakref.WeakKeyDictionary()

    def fit(self, model: nn.Module, key_mapper: KeyMapper) -> match.Fit:
        """The same patch objects each time, which is how a load knows what has not changed."""
        if model not in self._fits:
            try:
                self._fits[model] = match.fit(self.content, model, key_mapper(model, {}))
            except match.MissingKey as error:
                message = f"Warmstart: the LoRA {self.name!r} is incomplete: it lacks {error}."
                raise files.BadLora(message) from None
        return self._fits[model]


class LoraCache:
    def __init__(self, max_bytes: float | None = None) -> None:
        by_ram = min(_MAX_BYTES, _MAX_SHARE_OF_RAM * psutil.virtual_memory().total)
        self._max_bytes = by_ram if max_bytes is None else max_bytes
        self._loras: OrderedDict[Path, Lora] = OrderedDict()

    def get(self, path: Path, name: str) -> Lora:
        if path in self._loras and self._loras[path].stamp != stamp(path):
            self._drop(path)
        if path in self._loras:
            self._loras.move_to_end(path)
            return self._loras[path]
        lora = Lora(path, name)
        if lora.buffer.nbytes <= self._max_bytes:
            self._loras[path] = lora
            while len(self._loras) > MAX_LORAS or self.snapshot()["bytes"] > self._max_bytes:
                self._drop(next(iter(self._loras)))
            with suppress(*CHANGES):  # it is only uploaded more slowly
                lora.pinned = bool(mm.unpin_memory and mm.pin_memory(lora.buffer))
        return lora

    def clear(self) -> None:
        for path in list(self._loras):
            self._drop(path)

    def snapshot(self) -> dict[str, Any]:
        loras = list(self._loras.values())
        size = sum(lora.buffer.nbytes for lora in loras)
        return {
            "ready": [lora.name for lora in loras],
            "bytes": size,
            "limit": int(self._max_bytes),
        }

    def _drop(self, path: Path) -> None:
        """MODELs that use it keep its tensors."""
        lora = self._loras.pop(path)
        if lora.pinned:
            mm.unpin_memory(lora.buffer)
