"""Lists, verifies and prunes a store, and holds it to its size limit."""

import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import manifest
from .errors import Damaged, Unsupported
from .store import DRAFT_NAME, ENTRY_NAME, Store, remove_entry

DEFAULT_LIMIT = 2 * 2**30
_UNITS = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_ABANDONED = 3600.0  # seconds; a younger leftover may be another process's write in progress

#: Given what an entry was built with, why this machine cannot use it, if so.
Misfit = Callable[[Mapping[str, str]], str | None]


@dataclass
class Item:
    id: str
    bytes: int
    last_used: float
    name: str = ""
    block: str = ""
    damage: str | None = None
    unusable: str | None = None  # it is whole, or may be, but of no use here

    @property
    def problem(self) -> str | None:
        return self.damage or self.unusable


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([kmgt])(?:i?b)?", text.strip(' \t"').lower())
    if found is None:
        raise ValueError(f"{text!r} is not a size. Write one like 500MB or 2.5GB")
    return int(float(found[1]) * _UNITS[found[2]])


def limit() -> int:
    text = os.environ.get("WARMSTART_CACHE_LIMIT", "").strip()
    try:
        return parse_size(text) if text else DEFAULT_LIMIT
    except ValueError as error:
        raise ValueError(f"WARMSTART_CACHE_LIMIT: {error}") from None


def listing(store: Store, misfit: Misfit | None = None, *, verify: bool = False) -> list[Item]:
    """Most recently used first. Only with `verify` is the code read too."""
    items = []
    for item in entries(store):
        try:
            entry = store.entry(item.id)
            item.name, item.block = manifest.title(entry.manifest), entry.manifest["block"]
            item.unusable = misfit(entry.manifest["environment"]) if misfit else None
            if verify:
                entry.read_code()
        except FileNotFoundError:  # another process has just removed it
            continue
        except Damaged as error:
            item.damage = str(error)
        except Unsupported as error:
            item.unusable = str(error)
        except OSError as error:
            item.unusable = f"its manifest cannot be read ({error.strerror})"
        items.append(item)
    return items


def overview(store: Store, items: list[Item]) -> dict[str, Any]:
    size, entries = sum(item.bytes for item in items), [vars(item) for item in items]
    return {"store": str(store.root), "bytes": size, "limit": limit(), "entries": entries}


def evict(store: Store, size: int, spare: Collection[str] = ()) -> list[Item]:
    """Removes the least recently used entries, apart from `spare`, until `size` bytes are left."""
    removed = []
    for item in over_limit(entries(store), size, spare):
        if remove(store, item):
            removed.append(item)
    remove_leftovers(store)
    return removed


def over_limit(items: list[Item], size: int, spare: Collection[str] = ()) -> Iterator[Item]:
    total = sum(item.bytes for item in items)
    for item in reversed(items):
        if total > size and item.id not in spare:
            total -= item.bytes
            yield item


def remove(store: Store, item: Item) -> bool:
    path = store.regions / f"{item.id}.json"
    remove_entry(path)
    return not path.exists()


def remove_leftovers(store: Store) -> None:
    """What a killed process left: drafts, and code that never got its manifest."""
    for folder in (store.regions, store.choices, store.kernel_folder):
        files = _files(folder)
        for name, facts in files.items():
            stem, suffix = os.path.splitext(name)
            orphan = suffix == ".bin" and ENTRY_NAME.fullmatch(stem) and f"{stem}.json" not in files
            if (orphan or DRAFT_NAME.fullmatch(name)) and time.time() - facts.st_mtime > _ABANDONED:
                with suppress(OSError):
                    (folder / name).unlink()


def entries(store: Store) -> list[Item]:
    """Most recently used first, and without reading any."""
    files, items = _files(store.regions), []
    for name, facts in files.items():
        if name.endswith(".json") and ENTRY_NAME.fullmatch(stem := name.removesuffix(".json")):
            code = files.get(f"{stem}.bin")
            size = facts.st_size + (code.st_size if code else 0)
            items.append(Item(stem, size, (code or facts).st_mtime))
    return sorted(items, key=lambda item: (-item.last_used, item.id))


def _files(folder: Path) -> dict[str, os.stat_result]:
    found = {}
    with suppress(FileNotFoundError), os.scandir(folder) as files:
        for file in files:
            with suppress(OSError):
                if file.is_file():
                    found[file.name] = file.stat()
    return found
