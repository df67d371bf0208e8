"""Runs compiles in separate processes, where a crash, a hang or a cancel harms nothing.

The queue's thread never calls CUDA, since that could void another thread's capture.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from ..base.errors import Unsupported, summary
from ..base.machine import cores
from ..host import Host
from .worker import Worker, most_workers

_POLL = 0.05
_CORES_TO_START_EARLY = 4  # with fewer, a worker's imports would slow the sampler
# Fake tensors share caches across the process, and a host's stand-ins serve one trace at a time.
_tracing = threading.RLock()


class CompileFailed(Unsupported):
    def __init__(self, cause: str, *, retryable: bool = False) -> None:
        super().__init__(f"compiling failed ({cause})")
        self.retryable = retryable  # worth another try in a later run


class Cancelled(CompileFailed):
    def __init__(self) -> None:
        Unsupported.__init__(self, "compiling was cancelled")
        self.retryable = True


class JobState(Enum):
    UNTRACED = auto()
    TRACED = auto()  # it waits for a worker, or has one
    DONE = auto()


@dataclass(eq=False)
class Job:
    host: Host
    #: Makes the worker's task, by tracing. It is dropped then, and so is the copy of the block.
    prepare: Callable[[], dict[str, Any]] | None
    #: Called on the queue's thread with the code, its guards and the seconds it took.
    finish: Callable[[bytes, str, float], Any]
    task: dict[str, Any] | None = None
    urgent: bool = False  # a sampler waits for it
    retry_after_crash: bool = True
    cancelled: bool = False  # any thread may set it; the queue's thread then ends the job
    started: float = 0.0
    result: Future[Any] = field(default_factory=Future)

    @property
    def state(self) -> JobState:
        if self.result.done():
            return JobState.DONE
        return JobState.UNTRACED if self.task is None else JobState.TRACED

    @property
    def failure(self) -> BaseException | None:
        return self.result.exception() if self.result.done() else None


class CompileQueue:
    """Workers start as jobs need them, and end `linger` seconds after their last one."""

    def __init__(self, linger: float = 0.0, time_limit: float = 900.0) -> None:
        self._linger, self._time_limit = linger, time_limit
        self._lock = threading.Lock()
        self._jobs: list[Job] = []
        self._workers: dict[Worker, Job | None] = {}  # only the queue's thread changes it
        self._allowed: dict[torch.device, int] = {}
        self._serving = self._sampler_waits = False
        self._last_busy = 0.0
        self.cancels = 0  # a run that sees this rise starts no more compiles

    @property
    def jobs(self) -> list[Job]:
        return self._jobs.copy()

    @property
    def pending(self) -> int:
        return len(self._jobs)

    @property
    def worker_pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers.copy()]

    def submit(self, job: Job) -> None:
        with self._lock:
            self._jobs.append(job)
            try:
                if not self._serving:
                    threading.Thread(
                        target=self._serve, name="warmstart-compile", daemon=True
                    ).start()
                self._serving = True
                return
            except RuntimeError as error:  # the process may have no more threads
                failure = CompileFailed(summary(error), retryable=True)
        self._end(job, failure)

    def prepare(self, job: Job) -> None:
        """Traces the job, unless another thread has or does. Either way it is over afterwards."""
        if job.state is not JobState.UNTRACED:  # it need not wait for the trace of another job
            return
        with _tracing:
            if (prepare := job.prepare) is not None and not job.cancelled:
                try:
                    job.task = prepare()
                except Exception as error:
                    self._end(job, error)
                job.prepare = None

    def hurry(self, job: Job) -> None:
        """A sampler waits for it, and may bring more jobs until `rest`."""
        job.urgent = self._sampler_waits = True
        self.prepare(job)

    def rest(self) -> None:
        """No more jobs are expected soon. Those in the queue still finish."""
        self._sampler_waits = False

    def cancel(self) -> int:
        """Cancels all compiles, from any thread, and returns their number. Later runs try again."""
        with self._lock:
            self.cancels += 1
            jobs = self.jobs
        for job in jobs:
            job.cancelled = True
        return len(jobs)

    def running_on(self, device: torch.device) -> int:
        """How many workers are on jobs for that device that nobody waits for."""
        jobs = self._workers.copy().values()
        return sum(job is not None and not job.urgent and job.host.device == device for job in jobs)

    def allow(self, device: torch.device, workers: int) -> None:
        """Limits `running_on` a GPU. Those beyond it are ended first, and their jobs wait."""
        self._allowed[device], deadline = workers, time.monotonic() + 5
        while self.running_on(device) > workers and time.monotonic() < deadline:
            time.sleep(_POLL / 5)

    def _serve(self) -> None:
        while True:
            try:
                self._poll()
            except BaseException as error:  # samplers wait for this thread, so nothing may end it
                self._fail_all(f"the compile queue stopped: {summary(error)}")
            with self._lock:
                if not self._jobs and not self._workers:
                    self._serving = False
                    return
            time.sleep(_POLL)

    def _poll(self) -> None:
        for worker, job in self._workers.copy().items():
            if job is not None:
                self._collect(worker, job)
            # One that ended unused stays to fail a job, or we would start them without end.
            elif worker.process.poll() is not None and worker.used:
                self._stop_worker(worker)
        for job in sorted(self.jobs, key=lambda job: not job.urgent):
            if job not in self._workers.values():
                self._assign(job)
        self._adjust_idle_workers()

    def _fail_all(self, cause: str) -> None:
        while self._workers:
            with suppress(BaseException):
                self._workers.popitem()[0].stop()
        for job in self.jobs:
            with suppress(BaseException):  # from a callback of its result, which is set by then
                self._end(job, CompileFailed(cause, retryable=job.retry_after_crash))

    def _has_vram(self, job: Job, more: int) -> bool:
        device = job.host.device
        free = job.urgent or device.type == "cpu"
        return free or self.running_on(device) + more <= self._allowed.get(device, 0)

    def _assign(self, job: Job) -> None:
        if job.cancelled:
            self._end(job, Cancelled())
        elif (task := job.task) is not None and self._has_vram(job, 1):
            try:
                idle = self._idle()
                worker = idle[0] if idle else self._start_worker(low_priority=not job.urgent)
                if worker is not None:
                    worker.start(task)
                    self._workers[worker], job.started = job, time.monotonic()
            except Exception as error:  # such as a limit on processes
                self._end(job, CompileFailed(summary(error), retryable=True))

    def _collect(self, worker: Worker, job: Job) -> None:
        self._last_busy = time.monotonic()
        try:
            if (reply := worker.reply) is None:
                self._check_running(worker, job)
                return
            if reply.error is not None:
                raise CompileFailed(reply.error, retryable=reply.out_of_memory)
            result = job.finish(reply.code, reply.guards, time.monotonic() - job.started)
        except Exception as error:
            self._stop_worker(worker)  # its CUDA context may be spoilt
            known = isinstance(error, CompileFailed)
            self._end(job, error if known else CompileFailed(summary(error)))
        else:
            self._workers[worker] = None
            self._end(job, result)

    def _check_running(self, worker: Worker, job: Job) -> None:
        if job.cancelled:
            raise Cancelled
        if (status := worker.process.poll()) is not None:
            raise CompileFailed(
                f"the compiler ended with status {status}", retryable=job.retry_after_crash
            )
        if time.monotonic() - job.started > self._time_limit:
            raise CompileFailed(f"no result after {self._time_limit:.0f} s")
        if not self._has_vram(job, 0):
            self._stop_worker(worker)

    def _adjust_idle_workers(self) -> None:
        """One for each job that is yet to be traced, so that its imports are over by then."""
        wanted = sum(job.state is JobState.UNTRACED for job in self.jobs)
        lingering = self._sampler_waits or time.monotonic() < self._last_busy + self._linger
        for place, worker in enumerate(self._idle()):
            if not lingering and (worker.used or place >= wanted):
                self._stop_worker(worker)
        if len(self._idle()) < wanted and cores() >= _CORES_TO_START_EARLY:
            with suppress(OSError):
                self._start_worker(low_priority=not self._sampler_waits)

    def _idle(self) -> list[Worker]:
        return [worker for worker, job in self._workers.items() if job is None]

    def _start_worker(self, *, low_priority: bool) -> Worker | None:
        if len(self._workers) >= most_workers():
            return None
        worker = Worker(low_priority=low_priority)
        self._workers[worker] = None
        return worker

    def _stop_worker(self, worker: Worker) -> None:
        worker.stop()
        self._workers.pop(worker, None)

    def _end(self, job: Job, outcome: Any) -> None:
        with self._lock:
            if job not in self._jobs:
                return
            job.prepare = job.task = None
            try:
                if isinstance(outcome, Exception):
                    job.result.set_exception(outcome.with_traceback(None))
                else:
                    job.result.set_result(outcome)
            finally:
                self._jobs.remove(job)
