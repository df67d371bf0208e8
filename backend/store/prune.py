"""Lists, verifies and prunes a store, and holds it and Inductor's files to the size limit."""

import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from ..base.errors import Damaged, Unsupported
from . import manifest, scratch
from .store import DRAFT_NAME, ENTRY_NAME, KERNEL_NAME, Store, remove_entry

DEFAULT_LIMIT = 2 * 2**30
_UNITS = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_ABANDONED = 3600.0  # seconds; a younger leftover may be another process's write in progress
_SCRATCH_SHARE = 8  # Inductor's files may take the limit divided by this

#: Given what an entry was built with, why this machine cannot use it, if so.
Misfit = Callable[[Mapping[str, str]], str | None]


class Condition(Enum):
    WHOLE = auto()
    DAMAGED = auto()
    UNREADABLE = auto()  # for now, as when it is locked, so it is never removed for that
    FOREIGN = auto()  # it was built for another machine or version


@dataclass
class Item:
    """An entry, or a file of our own kernels."""

    id: str
    bytes: int
    last_used: float
    name: str = ""
    block: str = ""
    condition: Condition = Condition.WHOLE
    problem: str | None = None  # the condition in words

    def describe(self) -> dict[str, Any]:
        facts = {key: vars(self)[key] for key in ("id", "bytes", "last_used", "name", "block")}
        kind = "damage" if self.condition is Condition.DAMAGED else "unusable"
        return facts | {"damage": None, "unusable": None, kind: self.problem}

    @property
    def is_kernel_file(self) -> bool:
        return bool(KERNEL_NAME.fullmatch(self.id))


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([kmgt])(?:i?b)?", text.strip(' \t"').lower())
    if found is None:
        raise ValueError(f"{text!r:.80} is not a size. Write one like 500MB or 2.5GB")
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
            item.name = manifest.title(entry.manifest)
            item.block = manifest.shown(entry.manifest["block"])
            if misfit and (reason := misfit(entry.manifest["environment"])):
                item.condition, item.problem = Condition.FOREIGN, manifest.shown(reason)
            if verify:
                entry.read_code()
        except FileNotFoundError:  # another process has just removed it
            continue
        except Damaged as error:
            item.condition, item.problem = Condition.DAMAGED, str(error)
        except Unsupported as error:
            item.condition, item.problem = Condition.UNREADABLE, str(error)
        except OSError as error:
            item.condition = Condition.UNREADABLE
            item.problem = f"its manifest cannot be read ({error.strerror})"
        items.append(item)
    return items


def overview(store: Store, items: list[Item]) -> dict[str, Any]:
    kernels = sum(item.bytes for item in kernel_files(store))
    return {
        "store": str(store.root),
        "bytes": sum(item.bytes for item in items) + kernels,
        "kernel_bytes": kernels,
        "limit": limit(),
        "entries": [item.describe() for item in items],
    }


def evict(store: Store, size: int, spare: Collection[str] = ()) -> list[Item]:
    """Removes what was least recently used, apart from `spare`, until `size` bytes are left.

    Tuning choices stay: they take about 200 bytes each, and fix a picture's bits.
    """
    removed = remove(store, over_limit([*entries(store), *kernel_files(store)], size, spare))
    remove_leftovers(store)
    trim_scratch(size)
    return removed


def over_limit(items: list[Item], size: int, spare: Collection[str] = ()) -> Iterator[Item]:
    total, spared = sum(item.bytes for item in items), set(spare)
    for item in reversed(_by_last_use(items)):
        if total > size and item.id not in spared:
            total -= item.bytes
            yield item


def remove(store: Store, items: Iterable[Item]) -> list[Item]:
    """Returns those that are gone."""
    removed = []
    for item in items:
        if item.is_kernel_file:
            _delete(path := store.kernel_folder / item.id)
        else:
            remove_entry(path := store.regions / f"{item.id}.json")
        if not path.exists():
            removed.append(item)
    return removed


def trim_scratch(store_limit: int) -> None:
    """Removes the oldest of what compiles and loads left, but nothing that one may be using."""
    folder, items = scratch.folder(), []
    with suppress(OSError):  # another process may be trimming too
        # At this depth each is whole: a file, or the folder of one kernel or graph.
        for part in folder.glob("*/*"):
            with suppress(OSError):
                facts = [path.lstat() for path in (part, *part.rglob("*"))]
                size, written = sum(f.st_size for f in facts), max(f.st_mtime for f in facts)
                items.append(Item(str(part), size, written))
    young = [item.id for item in items if time.time() - item.last_used < _ABANDONED]
    for item in over_limit(items, store_limit // _SCRATCH_SHARE, young):
        shutil.rmtree(item.id, ignore_errors=True)
        _delete(Path(item.id))


def remove_leftovers(store: Store) -> None:
    """What a killed process left: drafts, and code that never got its manifest."""
    for folder in (store.regions, store.choices, store.kernel_folder):
        files = _files(folder)
        for name, facts in files.items():
            stem, suffix = os.path.splitext(name)
            orphan = suffix == ".bin" and ENTRY_NAME.fullmatch(stem) and f"{stem}.json" not in files
            if (orphan or DRAFT_NAME.fullmatch(name)) and time.time() - facts.st_mtime > _ABANDONED:
                _delete(folder / name)


def entries(store: Store) -> list[Item]:
    """Most recently used first, and without reading any."""
    files, items = _files(store.regions), []
    for name, facts in files.items():
        if name.endswith(".json") and ENTRY_NAME.fullmatch(stem := name.removesuffix(".json")):
            code = files.get(f"{stem}.bin")
            size = facts.st_size + (code.st_size if code else 0)
            items.append(Item(stem, size, (code or facts).st_mtime))
    return _by_last_use(items)


def kernel_files(store: Store) -> list[Item]:
    files = _files(store.kernel_folder).items()
    items = (Item(name, facts.st_size, facts.st_mtime) for name, facts in files)
    return [item for item in items if item.is_kernel_file]


def _by_last_use(items: list[Item]) -> list[Item]:
    return sorted(items, key=lambda item: (-item.last_used, item.id))


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _files(folder: Path) -> dict[str, os.stat_result]:
    found = {}
    with suppress(FileNotFoundError), os.scandir(folder) as files:
        for file in files:
            with suppress(OSError):
                if file.is_file():
                    found[file.name] = file.stat()
    return found
