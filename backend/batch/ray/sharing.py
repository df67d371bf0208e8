"""Carries compiled code and tuning choices between workers as bundles, so no folder is shared.

Of two workers that made the same thing at once, only the first counts. So on equal cards a job's
picture does not depend on its worker.
"""

import io
import shutil
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ...base.errors import Unsupported, summary
from ...store import bundle, prune
from ...store.store import Store
from ..client import Lost

#: A region's key with its entry's id, or a question with its choice.
_Answer = tuple[str, str]


class Addition(NamedTuple):
    worker: str | None  # None for what the user's store had
    answers: set[_Answer]
    bundle: bytes


class SharedStore:
    """The command's side. What the workers add is kept in the user's store for the next run."""

    def __init__(self, store: Store, say: Callable[[str], None]) -> None:
        self._store, self._say = store, say
        self._limit, self._can_keep, self._lock = prune.limit(), True, threading.Lock()
        whole = [item.id for item in prune.listing(store, verify=True) if not item.problem]
        self.additions = [Addition(None, _answers(store), _pack(store, whole))]

    def add(self, new: Addition, received: int) -> None:
        """`received` is the number of additions that its worker had when the job was queued."""
        with self._lock:
            missed = (other for other in self.additions[received:] if other.worker != new.worker)
            theirs = dict(answer for other in missed for answer in other.answers)
            if any(theirs.get(key, value) != value for key, value in new.answers):
                raise Lost("another worker made the same code first, and it restarts to use that")
            self.additions.append(new)
            self.keep(new)

    def keep(self, new: Addition) -> None:
        try:
            if self._can_keep:
                bundle.unpack(self._store, io.BytesIO(new.bundle), self._limit)
        except (OSError, ValueError, Unsupported) as error:
            self._can_keep = False
            self._say(
                f"Compiled code cannot be saved in {self._store.root} ({summary(error)}), so the "
                "next run will compile it again. --store picks another folder."
            )


class WorkerStore:
    """A worker's side. It starts empty, so that no older choice can differ from the others'."""

    def __init__(self, worker: str, root: Path, additions: Iterable[Addition] = ()) -> None:
        shutil.rmtree(root, ignore_errors=True)
        self._worker, self.store = worker, Store(root)
        self._shared: set[_Answer] = set()
        self.receive(additions)
        self._first_kernels = self._kernels()

    def receive(self, additions: Iterable[Addition]) -> None:
        """Their code is trusted, since the members of a Ray cluster run each other's anyway."""
        for addition in additions:
            ids = bundle.unpack(self.store, io.BytesIO(addition.bundle), bundle.MAX_BYTES)
            self._shared |= addition.answers | _regions(ids)  # packing may change an id

    def unshared(self, *, last: bool = False) -> Addition | None:
        """Kernels go along with anything else that is new, and alone only in the `last` one."""
        new = _answers(self.store) - self._shared
        if not new and not (last and self._kernels() - self._first_kernels):
            return None
        self._shared |= new
        ids = [item.id for item in prune.entries(self.store) if _regions([item.id]) <= new]
        return Addition(self._worker, new, _pack(self.store, ids))

    def _kernels(self) -> set[str]:
        return {item.id for item in prune.kernel_files(self.store)}


def _answers(store: Store) -> set[_Answer]:
    choices = {(path.name, str(record["choice"])) for path, record in store.choice_records()}
    return choices | _regions(item.id for item in prune.entries(store))


def _regions(ids: Iterable[str]) -> set[_Answer]:
    return {(name.partition("-")[0], name) for name in ids}


def _pack(store: Store, ids: list[str]) -> bytes:
    bundle.pack(store, file := io.BytesIO(), ids)
    return file.getvalue()
