"""Has Triton keep what it builds for us in the store.

Its own cache has long paths, absolute ones inside its files, and no checksums.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import CacheManager, FileCacheManager

from ..store.store import find_kernel_file, save_kernel_file


@contextmanager
def kept_in(folder: Path | None) -> Iterator[None]:
    with triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        if folder is not None:
            triton.knobs.cache.manager_class = partial(_Manager, folder)
            triton.knobs.compilation.store_binary_only = True
        yield


def start_driver(folder: Path) -> None:
    with kept_in(folder):
        triton.runtime.driver.active  # noqa: B018  (it is made on first use)


class _Manager(CacheManager):
    """What the store cannot take goes to Triton's own cache."""

    def __init__(self, folder: Path, key: str, **_: bool) -> None:
        self._folder, self._key = folder, key

    def get_file(self, filename: str) -> str | None:
        if path := find_kernel_file(self._folder, f"{self._key}/{filename}"):
            return str(path)
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
        if os.access(self._folder, os.W_OK):
            return None
        found: str | None = FileCacheManager(self._key).get_file(filename)
        return found

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        raw = data if isinstance(data, bytes) else str(data).encode()
        try:
            return str(save_kernel_file(self._folder, f"{self._key}/{filename}", raw))
        except OSError:
            return str(FileCacheManager(self._key).put(raw, filename))

    def get_group(self, filename: str) -> dict[str, str | None] | None:
        if (path := self.get_file(f"{filename}.group")) is None:
            return None
        group = {name: self.get_file(name) for name in json.loads(Path(path).read_bytes())}
        return group if all(group.values()) else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        self.put(json.dumps(list(group)), f"{filename}.group")
