"""Has ComfyUI run a node again when its file is overwritten, also if the name comes over a link."""

from contextlib import suppress
from pathlib import Path

import folder_paths


def stamp(path: Path) -> tuple[int, ...]:
    """Changes when the file does."""
    facts = path.stat()
    return facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino


class FileChanges:
    """For one of ComfyUI's model folders. Only the thread that runs jobs uses it.

    ComfyUI asks for a fingerprint before any node has run, and gives None for a linked input. The
    node's cached result may then stem from any file that it has read, so a change to any counts.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._stamps: dict[str, object] = {}
        self._changes = 0

    def note(self, name: str) -> None:
        """Call it before the file is read."""
        now = self._stamp(name)
        self._changes += self._stamps.get(name, now) != now
        self._stamps[name] = now

    def fingerprint(self, name: object) -> str:
        """The same for as long as nothing changes, so that a repeated job stays cached."""
        if name is not None:
            return str(self._stamp(str(name)))
        for known in self._stamps:
            self.note(known)
        return f"after {self._changes} changes"

    def _stamp(self, name: str) -> object:
        with suppress(OSError, ValueError):
            if path := folder_paths.get_full_path(self._folder, name):
                return stamp(Path(path))
        return None
