"""What a ComfyUI process has one of. Each is made on first use, so that start-up stays quick."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import folder_paths

from warmstart.base.options import comfyui_store, store_override

from .listener import Listener

if TYPE_CHECKING:
    from warmstart.runtime.engine import Engine

_Cache = TypeVar("_Cache")


def store_folder() -> Path:
    return store_override() or comfyui_store(Path(folder_paths.get_user_directory())).absolute()


class Services:
    def __init__(self) -> None:
        self.listener = Listener()
        self._lock = threading.Lock()  # the server's threads and the sampler's may both be first
        self._engine: Engine | None = None
        self._ram_caches: dict[type, Any] = {}

    @property
    def engine(self) -> "Engine":
        with self._lock:
            if self._engine is None:
                from warmstart.runtime.engine import Engine

                self._engine = Engine(store_folder())
            return self._engine

    def ram_cache(self, kind: type[_Cache]) -> _Cache:
        """The one instance of a class that keeps things in RAM until its `clear` is called."""
        cache: _Cache = self._ram_caches.get(kind) or self._ram_caches.setdefault(kind, kind())
        return cache

    def clear_ram_caches(self) -> None:
        for cache in list(self._ram_caches.values()):
            cache.clear()


services = Services()
