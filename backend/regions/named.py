"""Offers the store's entries by name, and loads those of one name ahead of sampling."""

import math
from contextlib import suppress

import torch

from ..base.errors import Unsupported
from ..store import manifest, prune
from ..store.store import Entry, Store
from ..torchutil import environment
from .loader import Loader

_MOST_LOADED = 12  # entries; any other is loaded when a block needs it
_MOST_READ = 16 * 2**20  # bytes of manifests, for one call of `names`


class Caches:
    """A cache is all entries of one family, precision and GPU. Its name is never used as a path."""

    def __init__(self, store: Store, loader: Loader) -> None:
        self._store, self._loader = store, loader
        self._names: dict[str, str] = {}  # by id, which fixes an entry's content

    def names(self) -> list[str]:
        """ComfyUI asks on its server's thread. What is too much for one call waits for the next."""
        return sorted(set(self._by_id(_MOST_READ).values()))

    def _by_id(self, budget: float = math.inf) -> dict[str, str]:
        found = {}
        with suppress(OSError):
            for item in prune.entries(self._store):
                if name := self._names.get(item.id):
                    found[item.id] = name
                elif budget > 0:
                    with suppress(OSError, Unsupported):
                        size = (self._store.regions / f"{item.id}.json").stat().st_size
                        budget -= min(size, manifest.MAX_BYTES)
                        found[item.id] = manifest.title(self._store.entry(item.id).manifest)
        self._names = found
        return found

    def load(self, name: str, device: torch.device, host_version: str) -> str | None:
        """Why none of its entries could be loaded, if so. The name is only ever compared."""
        by_id = self._by_id()
        ids = [entry_id for entry_id, title in by_id.items() if title == name]
        if not ids:
            others = "; ".join(sorted(set(by_id.values()))[:8]) or "none"
            return f'the store has no cache "{manifest.shown(name)}" (it has: {others})'
        now, reasons, loaded = environment.of(device, host_version), [], 0
        for entry_id in ids:
            try:
                self._load_entry(self._store.entry(entry_id), device, now)
            except (OSError, Unsupported) as error:
                reasons.append(manifest.shown(str(error)))
            else:
                if (loaded := loaded + 1) == _MOST_LOADED:
                    break
        return None if loaded else f'the cache "{name}" does not fit ({reasons[0]})'

    def _load_entry(self, entry: Entry, device: torch.device, now: dict[str, str]) -> None:
        if difference := environment.first_difference(entry.manifest["environment"], now):
            raise Unsupported(difference)
        self._loader.load(entry, device)
