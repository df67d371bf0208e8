"""A temporary folder, and perhaps a process, that go when their owner does, even if it is killed.

This file is also the script that sees to it. Its standard input closes however its parent ends.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any


class TempFolder:
    def __init__(self, parent: str | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="ws", dir=parent))
        command = [sys.executable, "-I", __file__, str(self.path)]
        self._watcher = _detached(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, command: list[str], **settings: Any) -> "subprocess.Popen[bytes]":
        """Starts the one process that uses the folder, and is ended before the folder goes."""
        self._process = _detached(command, **settings)
        if self._watcher.stdin is not None:
            self._watcher.stdin.write(b"%d" % self._process.pid)
            self._watcher.stdin.flush()
        return self._process

    def close(self) -> None:
        if self._process is not None and self._process.returncode is None:
            _kill(self._process.pid)
            self._process.wait()
        with self._watcher:
            self._watcher.kill()
        shutil.rmtree(self.path, ignore_errors=True)


def _detached(command: list[str], **settings: Any) -> "subprocess.Popen[bytes]":
    """Out of the reach of Ctrl+C, which is for its owner to act on."""
    group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    return subprocess.Popen(command, start_new_session=True, creationflags=group, **settings)


def _kill(process_id: int) -> None:
    """With it goes whatever it has started, except on Windows."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(process_id, signal.SIGTERM)
        else:
            os.killpg(process_id, signal.SIGKILL)


if __name__ == "__main__":
    if started := sys.stdin.buffer.read():
        _kill(int(started))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
