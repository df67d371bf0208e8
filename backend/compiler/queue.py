"""Runs traces and compiles in separate processes, where a crash, a hang or a cancel harms nothing.

The queue's thread never calls CUDA, since that could void another thread's capture.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from ..base.errors import Unsupported, summary
from ..host import Host
from ..threads import slices
from . import absent_gpu
from .pool import Pool
from .worker import Reply, Worker

_POLL = 0.25  # seconds; a worker's answer and a new job are seen at once
_USUAL_VRAM = 256 * 2**20
# Fake tensors share caches across the process, and a host's stand-ins serve one trace at a time.
_tracing = slices.Lock()


class CompileFailed(Unsupported):
    def __init__(self, cause: str, *, retryable: bool = False) -> None:
        super().__init__(f"compiling failed ({cause})")
        self.retryable = retryable  # worth another try in a later run


class Cancelled(CompileFailed):
    def __init__(self) -> None:
        Unsupported.__init__(self, "compiling was cancelled")
        self.retryable = True


class JobState(Enum):
    UNTRACED = auto()  # it waits for this process to trace it
    TRACING = auto()  # it waits for a worker to trace it, or has one
    TRACED = auto()  # it waits for a worker, or has one
    DONE = auto()


class RemoteTrace(NamedTuple):
    task: dict[str, Any]
    #: Called on the queue's thread. It makes the job's task of the answer, unless it raises.
    accept: Callable[[bytes], dict[str, Any]]
    declined: Callable[[str], None]  # with the reason


@dataclass(eq=False)
class Job:
    host: Host
    #: Makes the worker's task, by tracing. It is dropped then, and so is the copy of the block.
    prepare: Callable[[], dict[str, Any]] | None
    #: Called on the queue's thread with the code, its guards and the seconds it took.
    finish: Callable[[bytes, str, float], Any]
    task: dict[str, Any] | None = None
    #: Bytes of tensors that it needs on the GPU. With none, the GPU is hidden from its worker.
    vram: int = _USUAL_VRAM
    remote: RemoteTrace | None = None  # tried before `prepare`
    #: Whether `prepare` could begin or resume now. Some code and settings hold only during a run.
    can_go_on: Callable[[], bool] | None = None
    waits_for_run: bool = False  # it could not, in the latest pause between jobs
    urgent: bool = False  # a sampler waits for it
    optional: bool = False  # the model is compiled without it, as it is without a timing
    guessed: bool = False  # no run has asked for it yet
    retry_after_crash: bool = True
    cancelled: bool = False  # any thread may set it; the queue's thread then ends the job
    started: float = 0.0
    card: str = ""  # that its worker pretends to have
    result: Future[Any] = field(default_factory=Future)
    #: Held while a worker's trace is taken, or given up for one of our own.
    choosing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def state(self) -> JobState:
        if self.result.done():
            return JobState.DONE
        if self.remote is not None:
            return JobState.TRACING
        return JobState.UNTRACED if self.task is None else JobState.TRACED

    @property
    def needs_gpu(self) -> bool:
        """Whether its worker takes VRAM that a run may need, and so must be allowed to."""
        return not self.urgent and not self.card and self.host.device.type != "cpu"

    @property
    def failure(self) -> BaseException | None:
        return self.result.exception() if self.result.done() else None


class _Task(NamedTuple):
    worker: Worker
    is_trace: bool


class CompileQueue:
    """Workers start as jobs need them, and stay at least `linger` seconds after their last one."""

    def __init__(self, linger: float = 0.0, time_limit: float = 900.0) -> None:
        self._time_limit = time_limit
        self._lock, self._news = threading.Lock(), threading.Event()
        self._pool = Pool(linger, self._news.set)
        self._jobs: list[Job] = []
        self._running: dict[Job, _Task] = {}  # only the queue's thread changes it
        self._allowed: dict[torch.device, int] = {}
        self._serving = False
        self.cancels = 0  # a run that sees this rise starts no more compiles

    @property
    def jobs(self) -> list[Job]:
        return self._jobs.copy()

    @property
    def pending(self) -> int:
        return len(self._jobs)

    @property
    def compiling(self) -> int:
        """Without those that wait for what may never come: a run, or VRAM for an optional job."""
        refused = {device for device, workers in self._allowed.copy().items() if not workers}
        return sum(
            not (job.waits_for_run or (job.optional and job.host.device in refused))
            for job in self.jobs
        )

    @property
    def worker_pids(self) -> list[int]:
        return [worker.process.pid for worker in self._pool.workers]

    def submit(self, job: Job) -> None:
        card = absent_gpu.describe(job.host.device)
        job.card, job.optional = ("", bool(card)) if job.vram else (card, False)
        self._pool.sampler_waits |= job.urgent  # before its worker is given a priority
        with self._lock:
            self._jobs.append(job)
        try:
            self._wake()
        except RuntimeError as error:  # the process may have no more threads
            self._end(job, CompileFailed(summary(error), retryable=True))

    def expect(self, device: torch.device, jobs: int) -> None:
        """Starts workers for jobs that come once a model has loaded, so their imports are over."""
        self._pool.expect([absent_gpu.describe(device)] * jobs)
        with suppress(RuntimeError):
            self._wake()

    def keep_warm(self) -> None:
        """Call it for each step. Workers stay for a while, in case a run needs other code."""
        self._pool.keep_warm()

    def _wake(self) -> None:
        with self._lock:
            if not self._serving:
                threading.Thread(target=self._serve, name="warmstart-compile", daemon=True).start()
            self._serving = True
        self._news.set()

    def prepare(self, job: Job) -> None:
        """Traces the job, unless another thread has or does. Either way it is over afterwards."""
        with job.choosing:
            job.remote = None
        if job.state is not JobState.UNTRACED:  # it need not wait for the trace of another job
            return
        with _tracing:
            if (prepare := job.prepare) is not None and not job.cancelled:
                try:
                    job.task = prepare()
                except Exception as error:
                    self._end(job, error)
                job.prepare = job.can_go_on = None
        self._news.set()

    def hurry(self, job: Job) -> None:
        """A sampler waits for it, and may bring more jobs until `rest`."""
        job.urgent = self._pool.sampler_waits = True
        job.waits_for_run = False
        self.prepare(job)

    def rest(self) -> None:
        """No more jobs are expected soon. Those in the queue still finish."""
        self._pool.sampler_waits = False

    def cancel(self) -> int:
        """Cancels all compiles, from any thread, and returns their number. Later runs try again."""
        with self._lock:
            self.cancels += 1
            jobs = self.jobs
        for job in jobs:
            job.cancelled = True
        self._news.set()
        return len(jobs)

    def running_on(self, device: torch.device) -> int:
        """How many workers have that GPU, for jobs that nobody waits for."""
        return sum(job.needs_gpu and job.host.device == device for job in self._running.copy())

    def needing(self, device: torch.device) -> list[Job]:
        """The jobs of those workers, and those that wait to be allowed one."""
        ready = (job for job in self.jobs if job.state is not JobState.UNTRACED)
        return [job for job in ready if job.needs_gpu and job.host.device == device]

    def allow(self, device: torch.device, workers: int) -> None:
        """Limits `running_on` a GPU. Those beyond it are ended first, and their jobs wait."""
        self._allowed[device], deadline = workers, time.monotonic() + 5
        self._news.set()
        while self.running_on(device) > workers and time.monotonic() < deadline:
            time.sleep(_POLL / 25)

    def _serve(self) -> None:
        while True:
            self._news.clear()
            try:
                self._poll()
            except BaseException as error:  # samplers wait for this thread, so nothing may end it
                self._fail_all(f"the compile queue stopped: {summary(error)}")
            with self._lock:
                if not self._jobs and self._pool.is_empty:
                    self._serving = False
                    return
            self._news.wait(_POLL)

    def _poll(self) -> None:
        for job, task in self._running.copy().items():
            self._collect(job, task)
        waiting: Counter[str] = Counter()
        # One that is traced goes before others, so that it stays with its worker.
        for job in sorted(self.jobs, key=lambda j: (not j.urgent, j.guessed, j.task is None)):
            if job not in self._running:
                self._assign(job, waiting)
        for device in self._allowed.copy():
            if not self.needing(device):  # the next job may meet a full card
                del self._allowed[device]
        coming = [job.card for job in self.jobs if job.state is JobState.UNTRACED]
        self._pool.adjust(coming, list(waiting.elements()))

    def _fail_all(self, cause: str) -> None:
        self._pool.stop_all()
        self._running.clear()
        for job in self.jobs:
            with suppress(BaseException):  # from a callback of its result, which is set by then
                self._end(job, CompileFailed(cause, retryable=job.retry_after_crash))

    def _has_vram(self, job: Job, more: int) -> bool:
        device = job.host.device
        return not job.needs_gpu or self.running_on(device) + more <= self._allowed.get(device, 0)

    def _assign(self, job: Job, waiting: Counter[str]) -> None:
        remote = job.remote
        if job.cancelled:
            self._end(job, Cancelled())
        elif (task := remote.task if remote else job.task) is not None and self._has_vram(job, 1):
            try:
                if job.guessed:
                    worker = self._pool.take_spare(job.card)
                else:
                    worker = self._pool.take(job.card, waiting[job.card], urgent=job.urgent)
                if worker is None:
                    waiting[job.card] += 1
                    return
                worker.start(task)
                self._running[job] = _Task(worker, remote is not None)
                job.started = job.started or time.monotonic()
            except Exception as error:  # such as a limit on processes
                self._end(job, CompileFailed(summary(error), retryable=True))

    def _collect(self, job: Job, task: _Task) -> None:
        worker, reply = task.worker, task.worker.reply
        try:
            if reply is None:
                self._check_running(job, worker)
            elif task.is_trace:
                self._release(job)
                self._take_trace(job, reply)
            elif reply.error is not None:
                raise CompileFailed(reply.error, retryable=reply.out_of_memory)
            else:
                result = job.finish(reply.code, reply.guards, time.monotonic() - job.started)
                self._release(job)
                self._end(job, result)
        except Exception as error:
            gave_up = worker.process.poll() is not None or (reply is not None and reply.error)
            self._release(job, stop=True)  # its CUDA context may be spoilt
            if task.is_trace and not job.cancelled:
                self._take_trace(job, Reply(error=summary(error)))
            elif job.card and gave_up and not (job.guessed or job.cancelled):
                logging.debug("Warmstart: a compile needs the GPU (%s).", summary(error))
                job.card, job.vram, job.started = "", _USUAL_VRAM, 0.0
            else:
                known = isinstance(error, CompileFailed)
                self._end(job, error if known else CompileFailed(summary(error)))

    def _take_trace(self, job: Job, reply: Reply) -> None:
        """If it will not do, the job is left for this process to trace."""
        with job.choosing:
            try:
                if reply.error is not None:
                    raise Unsupported(reply.error)
                if job.remote is not None:
                    job.task = job.remote.accept(reply.code)
                    job.prepare = job.can_go_on = None
            except Exception as error:
                job.started = 0.0
                if job.guessed:  # it is not worth any of a job's time
                    self._end(job, Cancelled())
                elif job.remote is not None:
                    job.remote.declined(summary(error))
            job.remote = None

    def _check_running(self, job: Job, worker: Worker) -> None:
        if job.cancelled:
            raise Cancelled
        if (status := worker.process.poll()) is not None:
            raise CompileFailed(
                f"the compiler ended with status {status}", retryable=job.retry_after_crash
            )
        if time.monotonic() - job.started > self._time_limit:
            may_have_starved = job.retry_after_crash and not job.urgent
            cause = f"no result after {self._time_limit:.0f} s"
            raise CompileFailed(cause, retryable=may_have_starved)
        if not self._has_vram(job, 0):
            self._release(job, stop=True)
            job.started = 0.0

    def _release(self, job: Job, *, stop: bool = False) -> None:
        worker = self._running[job].worker
        if stop:
            self._pool.stop(worker)
        worker.busy = False
        del self._running[job]

    def _end(self, job: Job, outcome: Any) -> None:
        with self._lock:
            if job not in self._jobs:
                return
            job.prepare = job.can_go_on = job.task = job.remote = None
            try:
                if isinstance(outcome, Exception):
                    job.result.set_exception(outcome.with_traceback(None))
                else:
                    job.result.set_result(outcome)
            finally:
                self._jobs.remove(job)
