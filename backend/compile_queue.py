"""Runs compiles in a separate process, where a crash or a cancel harms nothing."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .errors import Unsupported, summary

_TIME_LIMIT = 900.0
_POLL = 0.05


class CompileFailed(Unsupported):
    def __init__(self, cause: str, *, passing: bool = False) -> None:
        super().__init__(f"compiling failed ({cause})")
        self.passing = passing  # worth another try in a later run


class Cancelled(CompileFailed):
    def __init__(self) -> None:
        Unsupported.__init__(self, "compiling was cancelled")
        self.passing = True


@dataclass(eq=False)
class Job:
    graph: dict[str, Any]
    #: Called on the queue's thread with the code, its guards and the seconds it took.
    finish: Callable[[bytes, str, float], Any]
    result: Future[Any] = field(default_factory=Future)
    cancelled: bool = False


class CompileQueue:
    """The process starts with the first job, and ends `linger` seconds after `rest()`."""

    def __init__(self, linger: float = 0.0) -> None:
        self._linger = linger
        self._lock = threading.Lock()
        self._jobs: deque[Job] = deque()
        self._serving = False
        self.cancels = 0  # a run that sees this rise starts no more compiles
        self._stop_at: float | None = None
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pending(self) -> int:
        return len(self._jobs)

    @property
    def worker_pid(self) -> int | None:
        process = self._process
        return process.pid if process else None

    def submit(self, job: Job) -> None:
        with self._lock:
            self._jobs.append(job)
            self._stop_at = None
            if not self._serving:
                self._serving = True
                threading.Thread(target=self._serve, name="warmstart-compile", daemon=True).start()

    def cancel(self) -> int:
        """Cancels all compiles, from any thread, and returns their number. Later runs try again."""
        with self._lock:
            self.cancels += 1
            jobs = list(self._jobs)
        for job in jobs:
            job.cancelled = True
        return len(jobs)

    def rest(self) -> None:
        """No more jobs are expected soon. Those in the queue still finish."""
        with self._lock:
            if self._stop_at is None:
                self._stop_at = time.monotonic() + self._linger

    def _serve(self) -> None:
        while True:
            with self._lock:
                job = self._jobs[0] if self._jobs else None
                if job is None and self._stop_at is not None and time.monotonic() >= self._stop_at:
                    self._stop_worker()
                    self._serving = False
                    return
            if job is None:
                time.sleep(_POLL)
                continue
            try:
                result = self._compile(job)
            except Exception as error:
                self._jobs.popleft()
                known = isinstance(error, CompileFailed)
                job.result.set_exception(error if known else CompileFailed(summary(error)))
            else:
                self._jobs.popleft()
                job.result.set_result(result)

    def _compile(self, job: Job) -> Any:
        if job.cancelled:
            raise Cancelled
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="ws", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / "job.json").write_text(json.dumps(job.graph), encoding="utf-8")
            process = self._send(folder)
            while not (folder / "result.json").exists():
                failure: CompileFailed | None = None
                if job.cancelled:
                    failure = Cancelled()
                elif process.poll() is not None:
                    failure = CompileFailed(f"the compiler ended with status {process.returncode}")
                elif time.monotonic() - started > _TIME_LIMIT:
                    failure = CompileFailed(f"no result after {_TIME_LIMIT:.0f} s")
                if failure is not None:
                    self._stop_worker()
                    raise failure
                time.sleep(_POLL)
            result = json.loads((folder / "result.json").read_bytes())
            if "error" in result:
                self._stop_worker()  # its CUDA context may be spoilt
                raise CompileFailed(result["error"], passing=result["out_of_memory"])
            code = (folder / "region.bin").read_bytes()
        return job.finish(code, result["guards"], time.monotonic() - started)

    def _send(self, folder: Path) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._stop_worker()
            path = json.dumps([str(entry) for entry in sys.path])
            self._process = subprocess.Popen(
                [sys.executable, "-X", "utf8", str(Path(__file__).parent / "compiler/worker.py")],
                env={**os.environ, "WARMSTART_WORKER_PATH": path},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=None if os.environ.get("TORCH_LOGS") else subprocess.DEVNULL,
                bufsize=0,
            )
        if self._process.stdin is not None:
            with suppress(BrokenPipeError):  # the caller sees that the process has ended
                self._process.stdin.write(json.dumps(str(folder)).encode() + b"\n")
        return self._process

    def _stop_worker(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()
