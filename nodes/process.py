"""What a ComfyUI process has one of. Each is made on first use, so that start-up stays quick."""

import functools
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import folder_paths

from warmstart.options import store_override

if TYPE_CHECKING:
    from warmstart.engine import Engine

    from .custody import Custody
    from .lora_cache import LoraCache
    from .reuse import LastLoads

_making = threading.Lock()


def engine() -> "Engine":
    with _making:  # the server's thread and the sampler's may both be first
        return _make_engine()


@functools.cache
def _make_engine() -> "Engine":
    from warmstart.engine import Engine

    return Engine(store_override() or Path(_default_folder()).absolute())


def _default_folder() -> str:
    if hasattr(folder_paths, "get_system_user_directory"):
        return str(folder_paths.get_system_user_directory("warmstart"))
    return os.path.join(folder_paths.get_user_directory(), "__warmstart")  # an old ComfyUI


@functools.cache
def loras() -> "LoraCache":
    from .lora_cache import LoraCache

    return LoraCache()


@functools.cache
def last_loads() -> "LastLoads":
    from .reuse import LastLoads

    return LastLoads()


@functools.cache
def custody() -> "Custody":
    from .custody import Custody

    def forget() -> None:
        loras().clear()
        last_loads().clear()

    return Custody(engine(), forget)
