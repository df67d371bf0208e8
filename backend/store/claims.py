"""Lets one of a machine's processes compile what several need, such as the ranks of one picture.

A claim is a file lock, which ends with its process. Nothing depends on one: where none can be had,
each process compiles for itself.
"""

import time
from contextlib import suppress
from pathlib import Path

from ..base.checksum import digest
from . import scratch

_PATIENCE = 300.0  # seconds; whoever holds one for longer may be suspended, or starved


class Claim:
    def __init__(self, store: Path, *subject: object) -> None:
        import filelock  # late, since most of the command's actions run without it

        name = digest(repr((str(store.resolve()), subject)))[:16]
        # Not in the store, which may be read-only, or on a network's disk.
        path = Path(scratch.inductor_folder(), "ws-claims", name)
        self._lock, self._busy = filelock.FileLock(path, thread_local=False), filelock.Timeout
        self._since = path.with_suffix(".since")  # to try for a lock may change the lock's time

    def is_anothers(self) -> bool:
        """If not, it is now ours until `release`, as far as that is possible."""
        try:
            self._lock.acquire(blocking=False)
            self._since.touch()
        except self._busy:
            with suppress(OSError):
                return time.time() - self._since.stat().st_mtime < _PATIENCE
            return True
        except (OSError, NotImplementedError):
            pass
        return False

    def release(self) -> None:
        """From any thread."""
        if self._lock.is_locked:
            with suppress(OSError):
                self._since.unlink()
            self._lock.release(force=True)
