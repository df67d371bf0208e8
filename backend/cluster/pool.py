"""The bundles of one run, which every worker gets in the same order."""

import tempfile
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from ..base.errors import Unsupported, summary
from ..store import bundle, prune
from ..store.store import Store


class Pool:
    """The first is what the store had. What the workers add is kept there for the next run."""

    def __init__(self, store: Store, say: Callable[[str], None]) -> None:
        self._store, self._say = store, say
        self._limit, self._can_keep = prune.limit(), True
        whole = [item.id for item in prune.listing(store, verify=True) if not item.problem]
        self.bundles = [pack(store, whole)]
        #: Whoever holds it may compile or measure, and add a bundle.
        self.turn = threading.Lock()

    def add(self, data: bytes) -> None:
        self.bundles.append(data)
        self.keep(data)

    def keep(self, data: bytes) -> None:
        try:
            if self._can_keep:
                unpack(self._store, data, self._limit)
        except (OSError, ValueError, Unsupported) as error:
            self._can_keep = False
            self._say(
                f"Compiled code cannot be saved in {self._store.root} ({summary(error)}), so the "
                "next run will compile it again. --store picks another folder."
            )


def pack(store: Store, ids: Collection[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ws") as folder:
        bundle.export(store, path := Path(folder, "bundle.zip"), ids)
        return path.read_bytes()


def unpack(store: Store, data: bytes, limit: int = bundle.MAX_BYTES) -> None:
    """The members of a Ray cluster run each other's code in any case."""
    with tempfile.TemporaryDirectory(prefix="ws") as folder:
        (path := Path(folder, "bundle.zip")).write_bytes(data)
        bundle.import_trusted(store, path, limit)
