"""One compile process, as its parent sees it, and how many of them a machine can bear."""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..store import scratch
from ..store.store import write

_MOST_WORKERS = 4
_RAM_A_WORKER = 3 * 2**30


class Worker:
    """`compiler/worker.py` is the other side. Tasks and results are files in a folder."""

    def __init__(self, *, yielding: bool) -> None:
        """A `yielding` process has a lower priority than the sampler."""
        self._folder = Path(tempfile.mkdtemp(prefix="ws"))
        self.used = False
        script = Path(__file__).with_name("worker.py")
        path = json.dumps(list(map(str, sys.path)))
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-X", "utf8", str(script), str(self._folder)],
                env={**os.environ, **scratch.overrides(), "WARMSTART_WORKER_PATH": path},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=None if os.environ.get("TORCH_LOGS") else subprocess.DEVNULL,
                creationflags=getattr(subprocess, "BELOW_NORMAL_PRIORITY_CLASS", 0) * yielding,
            )
        except OSError:
            self._folder.rmdir()
            raise
        if yielding and sys.platform != "win32":
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self.process.pid, 5)

    def give(self, task: dict[str, Any]) -> None:
        self.used = True
        write(self._folder / "task.json", json.dumps(task).encode())

    def take(self) -> tuple[dict[str, Any], bytes] | None:
        """The task's result and its code, once they are there."""
        report, code = self._folder / "result.json", self._folder / "region.bin"
        if not report.exists():
            return None
        found = json.loads(report.read_bytes()), code.read_bytes() if code.exists() else b""
        report.unlink()
        code.unlink(missing_ok=True)
        return found

    def stop(self) -> None:
        if sys.platform != "win32" and self.process.returncode is None:
            with suppress(OSError):  # with it go the compilers that it started
                os.killpg(self.process.pid, signal.SIGKILL)
        with self.process:
            self.process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine_bears(workers: int) -> bool:
    """Those that have only just started have not taken their RAM yet, so all are counted."""
    if workers > min(_MOST_WORKERS, cores() // 2):
        return workers == 1
    return workers == 1 or _free_ram() >= workers * _RAM_A_WORKER


def _free_ram() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[2])
    free = _sum_in("/proc/meminfo", r"MemAvailable:\s+(\d+)") * 1024
    if limit := _sum_in("/sys/fs/cgroup/memory.max", r"(\d+)"):  # a container's
        return min(free, limit - _sum_in("/sys/fs/cgroup/memory.stat", r"(?:anon|shmem) (\d+)"))
    return free


def _sum_in(file: str, line: str) -> int:
    try:
        return sum(map(int, re.findall(f"(?m)^{line}", Path(file).read_text(encoding="ascii"))))
    except OSError:
        return 0
