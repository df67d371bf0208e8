"""A worker's store, and the place where its ComfyUI asks for a turn. See `turns`."""

import queue
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

from ..base import turns
from ..store import prune
from ..store.store import DRAFT_NAME, Store
from .pool import pack, unpack

_LONGEST_WAIT = 5.0  # seconds


class Exchange:
    """The store starts empty, so that no choice from another time can differ from the others'."""

    def __init__(self, folder: Path) -> None:
        self._store, key = Store(folder / "store"), secrets.token_bytes(32)
        self._listener = Listener(("127.0.0.1", 0), authkey=key)
        self._asking: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._asked = threading.Event()
        self._shared: set[Path] = set()
        #: How many of the pool's bundles it has.
        self.count = 0
        self.variables = {
            "WARMSTART_CACHE_DIR": str(self._store.root),
            turns.VARIABLE: f"{key.hex()} {self._listener.address[1]}",
        }
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with self._listener:  # if this thread fails, ComfyUI is refused and goes on without turns
            while True:
                with suppress(ConnectionError, EOFError, AuthenticationError):
                    self._asking.put(self._listener.accept())
                    self._asked.set()

    def receive(self, bundles: Sequence[bytes]) -> None:
        own = self._files() - self._shared
        for data in bundles:
            unpack(self._store, data)
            self.count += 1
        self._shared = self._files() - own

    def wait_for_request(self) -> int | None:
        """The `count`, if a turn is wanted. It returns soon, in case the caller is cut off."""
        if self._asking.empty():
            self._asked.wait(_LONGEST_WAIT)
        self._asked.clear()
        return None if self._asking.empty() else self.count

    def grant(self, bundles: Sequence[bytes]) -> bytes | None:
        """Lasts as long as the turn, and returns the next bundle of the pool if it made one."""
        if self._asking.empty():  # this actor has been restarted since
            return None
        with self._asking.get() as asking:
            self.receive(bundles)
            with suppress(OSError, EOFError):
                asking.send_bytes(turns.NEWS if bundles else turns.NO_NEWS)
                asking.recv_bytes()  # nothing comes; it ends when the connection does
        made = self.unshared()
        self.count += made is not None
        return made

    def unshared(self) -> bytes | None:
        if not (new := self._files() - self._shared):
            return None
        stems = {path.stem for path in new}
        data = pack(self._store, [e.id for e in prune.entries(self._store) if e.id in stems])
        self._shared |= new
        return data

    def _files(self) -> set[Path]:
        found = self._store.folder.glob("*/*")
        return {path for path in found if not DRAFT_NAME.fullmatch(path.name)}
