"""A process that traces and compiles. It is never given weights, and ends with its parent.

`Worker` is the parent's side and `serve` the process's own. They share a pipe, and nothing
listens for a connection. Torch is imported only once the process is tied to its parent.
"""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import psutil

from ..base.errors import Unsupported, is_out_of_memory, summary
from ..base.interpreter import this_python
from ..base.machine import cores
from ..store import scratch

_MOST_WORKERS = 6
_CORES_A_WORKER, _RAM_A_WORKER = 2, 3 * 2**30
_CORES_TO_IDLE, _BUSY = 4, 0.75  # the latter is a share of the machine's cores
_QUIET = 0.2  # seconds; the compile of a trace is asked for sooner than that
_CGROUP = Path("/sys/fs/cgroup")
# It loads the very package that the parent has, which as a plugin is not on the path.
# `multiprocessing.Process` would run the host's main script again.
_START = """
import sys
_, pipe, card, package, entry, module, *sys.path[:] = sys.argv
import importlib.util
spec = importlib.util.spec_from_file_location(package, entry)
sys.modules[package] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[package])
importlib.import_module(module).serve(int(pipe), card)
"""


class Reply(NamedTuple):
    code: bytes = b""
    guards: str = ""
    error: str | None = None
    out_of_memory: bool = False


class Worker:
    def __init__(
        self, *, low_priority: bool, card: str = "", news: Callable[[], object] = bool
    ) -> None:
        """With a `card` from `absent_gpu.describe`, it compiles for that one and can use none."""
        self.card, self._news = card, news
        self.ready = False  # its imports are over
        self.busy = self.used = self.has_vram = False
        self.reply: Reply | None = None  # to the latest task, once it has come
        self._pipe, theirs = connection.Pipe()
        package = sys.modules[__name__.partition(".")[0]]
        arguments = theirs.fileno(), card, package.__name__, package.__file__, __name__, *sys.path
        # An empty value would be no variable at all on Windows.
        hiding = {"CUDA_VISIBLE_DEVICES": "-1"} if card else {}
        with theirs:
            self.process = subprocess.Popen(
                [*this_python(), "-X", "utf8", "-c", _START, *map(str, arguments)],
                env={**os.environ, **scratch.overrides(), **hiding},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=None if os.environ.get("TORCH_LOGS") else subprocess.DEVNULL,
                creationflags=getattr(subprocess, "BELOW_NORMAL_PRIORITY_CLASS", 0) * low_priority,
                **_inheriting(theirs.fileno()),
            )
        if low_priority and sys.platform != "win32":
            with suppress(OSError):
                _step_back(self.process.pid, host_leaves_cores=bool(card))
        try:
            threading.Thread(target=self._listen, name="warmstart-worker", daemon=True).start()
        except RuntimeError as error:
            self.stop()
            raise OSError(str(error)) from None

    def _listen(self) -> None:
        with suppress(OSError, EOFError):  # the process has ended, and its status says how
            while True:
                if (reply := self._pipe.recv()) is not None:
                    self.reply = reply
                self.ready = True
                self._news()
        self.ready = True  # to fail a job, rather than have it wait
        self._news()

    def start(self, task: dict[str, Any]) -> None:
        """Returns at once. A large task fills the pipe of a process that is importing, or hangs."""
        message = json.dumps(task).encode()

        def send() -> None:
            with suppress(OSError):
                self._pipe.send_bytes(message)

        self.reply = None
        threading.Thread(target=send, name="warmstart-worker", daemon=True).start()
        self.busy = self.used = True
        self.has_vram |= not self.card and task.get("device") != "cpu"

    def stop(self) -> None:
        """The pipe closes with this object, since a call may still be using it."""
        if sys.platform != "win32" and self.process.returncode is None:
            with suppress(OSError):  # with it go the compilers that it started
                os.killpg(self.process.pid, signal.SIGKILL)
        with self.process:
            self.process.kill()


def _step_back(pid: int, *, host_leaves_cores: bool) -> None:
    """Each of torch's parallel loops waits for a thread on every core.

    Linux lets a process that is merely nice finish its time slice first, so that a copy of 50 µs
    takes 3 ms. An idle one yields at once, but gets no time on a machine without a free core.
    """
    os.setpriority(os.PRIO_PROCESS, pid, 5)
    has_room = cores() >= _CORES_TO_IDLE and os.getloadavg()[0] < _BUSY * (os.cpu_count() or 1)
    if sys.platform == "linux" and host_leaves_cores and has_room:
        os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))


def _inheriting(handle: int) -> dict[str, Any]:
    """The arguments with which `Popen` passes on this handle, and no other."""
    if sys.platform != "win32":
        return {"pass_fds": [handle]}
    os.set_handle_inheritable(handle, True)
    return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}


def most_workers() -> int:
    """One that has just started has not taken its RAM yet, so free RAM must hold them all."""
    return max(min(_MOST_WORKERS, cores() // _CORES_A_WORKER, _free_ram() // _RAM_A_WORKER), 1)


def has_ram_to_spare() -> bool:
    return _free_ram() >= _RAM_A_WORKER


def _free_ram() -> int:
    """psutil does not see a container's limit, at which the kernel kills the largest process."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # there is no container, or its limit is "max"
        limit = int((_CGROUP / "memory.max").read_bytes())
        lines = map(bytes.split, (_CGROUP / "memory.stat").read_bytes().splitlines())
        return min(free, limit - sum(int(n) for kind, n in lines if kind in (b"anon", b"shmem")))
    return free


def serve(handle: int, card: str) -> None:
    _end_with_parent()
    gc.disable()  # until a task is done, since collections take a fifth of its time
    pipe = getattr(connection, "PipeConnection", connection.Connection)(handle)  # Windows has both
    tasks = _Tasks(card)
    if tasks.get_ready(until=pipe.poll):
        pipe.send(None)
    while True:
        task = json.loads(pipe.recv_bytes())
        try:
            reply = Reply(*tasks.run(task))
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            reason = tasks.blame_torch(task, cause) or summary(cause)
            reply = Reply(error=reason, out_of_memory=is_out_of_memory(cause))
        pipe.send(reply)
        if not pipe.poll(_QUIET):
            gc.collect()
            if not gc.get_freeze_count():
                gc.freeze()  # the imports, which later collections can skip
            tasks.get_ready(until=pipe.poll)


class _Tasks:
    """A task is a graph for Inductor, or else names under "run" the function that takes it."""

    def __init__(self, card: str) -> None:
        from . import absent_gpu

        self._winners: dict[str, str] | None = None
        self._pretends = bool(card)
        if card:
            absent_gpu.pretend(card)

    def get_ready(self, until: Callable[[], bool]) -> bool:
        """False if a task came first."""
        for module in (".tracing.trace", ".inductor"):
            if not until():
                with suppress(Exception):  # a task meets it again, and tells of it
                    importlib.import_module(module, __package__)
        return not until()

    def blame_torch(self, task: dict[str, Any], error: BaseException) -> str | None:
        """Only for a compile. A trace that fails here is tried again by the parent."""
        import torch

        from .selftest import blame_torch

        return None if "run" in task else blame_torch(error, torch.device(task["device"]))

    def run(self, task: dict[str, Any]) -> tuple[bytes, str]:
        import torch

        from ..torchutil import devices, toolchain

        devices.select(device := torch.device(task["device"]))
        if "run" in task:
            result: tuple[bytes, str] = resolve_name(task["run"])(task)
            return result
        if not self._pretends and (lack := toolchain.missing_c_tools(device)):
            raise Unsupported(lack)
        from . import inductor

        if self._winners is None:
            self._winners = inductor.record_tuning()
        return inductor.build(task, self._winners)


def _end_with_parent() -> None:
    """Nothing is ever written to standard input. It closes however the parent ends."""
    # A private descriptor: on Windows a pending read of standard input stalls imports of DLLs.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform != "win32":
        os.setpgid(0, 0)  # the compilers that it starts join its group
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # the kernel then ends the group, even if Python is stuck
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def wait() -> None:
        os.read(lifeline, 1)
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
