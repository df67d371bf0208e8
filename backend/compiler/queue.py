"""Runs traces and compiles in separate processes, where a crash, a hang or a cancel harms nothing.

The queue's thread never calls CUDA, since that could void another thread's capture.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from ..base.errors import Unsupported, summary
from ..base.machine import cores
from ..host import Host
from ..threads import slices
from . import absent_gpu
from .worker import Reply, Worker, has_ram_to_spare, most_workers

_POLL = 0.05
_USUAL_VRAM = 256 * 2**20
# A change of settings may need another variant, and a worker takes seconds to start. So one stays
# for a while after its last job, as long as steps keep coming. All in seconds.
_WARM_AFTER_A_JOB, _WARM_AFTER_A_STEP, _WARM_FOR_A_LOAD = 60.0, 3.0, 30.0
_CORES_TO_START_EARLY = 4  # with fewer, a worker's imports would slow the sampler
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
    only_in_run: bool = False  # outside a run, its code or settings are different
    urgent: bool = False  # a sampler waits for it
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


class CompileQueue:
    """Workers start as jobs need them, and stay at least `linger` seconds after their last one."""

    def __init__(self, linger: float = 0.0, time_limit: float = 900.0) -> None:
        self._linger, self._time_limit = linger, time_limit
        self._lock = threading.Lock()
        self._jobs: list[Job] = []
        self._workers: dict[Worker, Job | None] = {}  # only the queue's thread changes it
        self._allowed: dict[torch.device, int] = {}
        self._serving = self._sampler_waits = False
        self._last_busy = self._warm_until = 0.0
        self._expected: list[str] = []  # the card of each worker that is to start ahead of its job
        self._tracing: set[Worker] = set()
        self._news = threading.Event()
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
        job.card = "" if job.vram else absent_gpu.describe(job.host.device)
        with self._lock:
            self._jobs.append(job)
        try:
            self._wake()
        except RuntimeError as error:  # the process may have no more threads
            self._end(job, CompileFailed(summary(error), retryable=True))

    def expect(self, device: torch.device, jobs: int) -> None:
        """Starts workers for jobs that come once a model has loaded, so their imports are over."""
        if cores() >= _CORES_TO_START_EARLY and not self._workers:
            self._expected = [absent_gpu.describe(device)] * jobs
            self._last_busy = time.monotonic()
            self._warm_until = self._last_busy + _WARM_FOR_A_LOAD
            with suppress(RuntimeError):
                self._wake()

    def keep_warm(self) -> None:
        """Call it for each step."""
        self._warm_until = time.monotonic() + _WARM_AFTER_A_STEP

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
                job.prepare = None
        self._news.set()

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
        """How many workers have that GPU, for jobs that nobody waits for."""
        jobs = self._workers.copy().values()
        return sum(job is not None and job.needs_gpu and job.host.device == device for job in jobs)

    def needing(self, device: torch.device) -> list[Job]:
        """The jobs of those workers, and those that wait to be allowed one."""
        ready = (job for job in self.jobs if job.state is not JobState.UNTRACED)
        return [job for job in ready if job.needs_gpu and job.host.device == device]

    def allow(self, device: torch.device, workers: int) -> None:
        """Limits `running_on` a GPU. Those beyond it are ended first, and their jobs wait."""
        self._allowed[device], deadline = workers, time.monotonic() + 5
        self._news.set()
        while self.running_on(device) > workers and time.monotonic() < deadline:
            time.sleep(_POLL / 5)

    def _serve(self) -> None:
        while True:
            self._news.clear()
            try:
                self._poll()
            except BaseException as error:  # samplers wait for this thread, so nothing may end it
                self._fail_all(f"the compile queue stopped: {summary(error)}")
            with self._lock:
                if not self._jobs and not self._workers and not self._expected:
                    self._serving = False
                    return
            self._news.wait(_POLL)

    def _poll(self) -> None:
        for worker, job in self._workers.copy().items():
            if job is not None:
                self._collect(worker, job)
            # One that ended unused stays to fail a job, or we would start them without end.
            elif worker.process.poll() is not None and worker.used:
                self._stop_worker(worker)
        # One that is traced goes first, so that it stays with its worker and is ready sooner.
        for job in sorted(self.jobs, key=lambda job: (not job.urgent, job.task is None)):
            if job not in self._workers.values():
                self._assign(job)
        for device in self._allowed.copy():
            if not self.needing(device):  # the next job may meet a full card
                del self._allowed[device]
        self._adjust_idle_workers()

    def _fail_all(self, cause: str) -> None:
        self._expected = []
        while self._workers:
            with suppress(BaseException):
                self._workers.popitem()[0].stop()
        for job in self.jobs:
            with suppress(BaseException):  # from a callback of its result, which is set by then
                self._end(job, CompileFailed(cause, retryable=job.retry_after_crash))

    def _has_vram(self, job: Job, more: int) -> bool:
        device = job.host.device
        return not job.needs_gpu or self.running_on(device) + more <= self._allowed.get(device, 0)

    def _assign(self, job: Job) -> None:
        remote = job.remote
        if job.cancelled:
            self._end(job, Cancelled())
        elif (task := remote.task if remote else job.task) is not None and self._has_vram(job, 1):
            try:
                if (worker := self._worker_for(job)) is not None:
                    worker.start(task, self._news.set)
                    (self._tracing.add if remote else self._tracing.discard)(worker)
                    self._workers[worker], job.started = job, job.started or time.monotonic()
            except Exception as error:  # such as a limit on processes
                self._end(job, CompileFailed(summary(error), retryable=True))

    def _worker_for(self, job: Job) -> Worker | None:
        idle = sorted(self._idle(), key=lambda worker: not worker.used)
        if fitting := [worker for worker in idle if worker.card == job.card]:
            return fitting[0]
        if idle and len(self._workers) >= most_workers():
            self._stop_worker(idle[-1])
        return self._start_worker(job.card, low_priority=not job.urgent)

    def _collect(self, worker: Worker, job: Job) -> None:
        self._last_busy = time.monotonic()
        try:
            if (reply := worker.reply) is None:
                self._check_running(worker, job)
            elif worker in self._tracing:
                self._workers[worker] = None
                self._take_trace(job, reply)
            elif reply.error is not None:
                raise CompileFailed(reply.error, retryable=reply.out_of_memory)
            else:
                result = job.finish(reply.code, reply.guards, time.monotonic() - job.started)
                self._workers[worker] = None
                self._end(job, result)
        except Exception as error:
            traced = worker in self._tracing
            self._stop_worker(worker)  # its CUDA context may be spoilt
            if traced and not job.cancelled:
                self._take_trace(job, Reply(error=summary(error)))
            elif job.card and worker.reply is not None and not job.cancelled:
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
                    job.task, job.prepare = job.remote.accept(reply.code), None
            except Exception as error:
                logging.debug("Warmstart: a worker could not trace a block (%s).", summary(error))
                job.started = 0.0
            job.remote = None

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
            job.started = 0.0

    def _adjust_idle_workers(self) -> None:
        """One for each job that is yet to be traced here, so that its imports are over by then."""
        wanted = [job for job in self.jobs if job.state is JobState.UNTRACED]
        now = time.monotonic()
        lingering = self._sampler_waits or now < self._last_busy + self._linger
        warm = now < min(self._last_busy + _WARM_AFTER_A_JOB, self._warm_until)
        for place, worker in enumerate(self._idle()):
            is_wanted = place < len(wanted) or (warm and has_ram_to_spare())
            if not lingering and (worker.has_vram or not is_wanted):
                self._stop_worker(worker)
        cards, self._expected = self._expected, []
        if cores() >= _CORES_TO_START_EARLY:
            cards += [job.card for job in wanted[len(self._idle()) :]]
        for card in cards:
            with suppress(OSError):
                self._start_worker(card, low_priority=not self._sampler_waits)

    def _idle(self) -> list[Worker]:
        return [worker for worker, job in self._workers.items() if job is None]

    def _start_worker(self, card: str, *, low_priority: bool) -> Worker | None:
        if len(self._workers) >= most_workers():
            return None
        worker = Worker(low_priority=low_priority, card=card)
        self._workers[worker] = None
        return worker

    def _stop_worker(self, worker: Worker) -> None:
        worker.stop()
        self._workers.pop(worker, None)
        self._tracing.discard(worker)

    def _end(self, job: Job, outcome: Any) -> None:
        with self._lock:
            if job not in self._jobs:
                return
            job.prepare = job.task = job.remote = None
            try:
                if isinstance(outcome, Exception):
                    job.result.set_exception(outcome.with_traceback(None))
                else:
                    job.result.set_result(outcome)
            finally:
                self._jobs.remove(job)
