"""Keeps every worker busy, on a thread of its own, and hands a lost worker's jobs to the rest."""

import itertools
import queue
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from .client import SUBFOLDER, File, Lost, Rejected, Result
from .graph.workflow import Request, Workflow
from .job_queue import JobQueue
from .jobs import Job
from .servers import CannotStart
from .uploads import Uploads
from .used_files import Source, UsedFiles

MAX_LOSSES = 3
_TRIES_TO_START = 3
_WAKE_EVERY = 0.5  # seconds; on Windows, Ctrl+C does not end a wait
_Event = TypeVar("_Event")


class Worker(Source, Protocol):
    """A `Client` with a ComfyUI of its own. After any call raises `Lost`, it is started again."""

    name: str

    def start(self) -> None:
        """Returns once it is ready and has no jobs. Raises `CannotStart`."""

    def close(self) -> None:
        """Any thread may call it at any time."""

    def node_types(self) -> dict[str, Any]: ...
    def forget_models(self) -> None: ...
    def upload(self, name: str, data: bytes) -> str: ...
    def submit(self, request: Request) -> str: ...
    def result(self, prompt_id: str) -> Result: ...
    def discard(self, files: list[File]) -> None: ...
    def counters(self) -> dict[str, int]: ...
    def uncompiled(self) -> list[str]: ...


class Ready(NamedTuple):
    worker: Worker
    node_types: dict[str, Any]


class EndedJob(NamedTuple):
    job: Job
    result: Result
    worker: str | None


class Scheduler:
    """A job may run twice if its worker is lost. Only the owning thread sees results, each once."""

    def __init__(self, workers: Sequence[Worker], say: Callable[[str], None]) -> None:
        self._workers, self._say = workers, say
        self._prefix = f"{SUBFOLDER}/{uuid.uuid4().hex[:8]}"
        # It is short, so that pictures do not pile up in memory before a slow disk.
        self._events: queue.Queue[object] = queue.Queue(maxsize=2 * len(workers))
        self._has_jobs, self._closed = threading.Event(), False
        self._ready: set[Worker] = set()
        self._losses: Counter[Job] = Counter()
        self._given_up = itertools.count(1)
        for worker in workers:
            threading.Thread(target=self._serve, args=(worker,), daemon=True).start()

    def first_ready(self) -> Ready:
        """Until `run`, the owning thread may ask that worker anything."""
        return self._wait_for(Ready)

    def run(self, workflow: Workflow, jobs: Sequence[Job], files: UsedFiles) -> Iterator[EndedJob]:
        """Raises `CannotStart` when no worker is left.

        A worker keeps its copy of a job's files until the caller asks for the next job.
        """
        yield from (EndedJob(job, Result(job.problem), None) for job in jobs if job.problem)
        good, workers = [job for job in jobs if not job.problem], len(self._workers)
        self._jobs = JobQueue(good, workers, share_code=workers > 1 and workflow.uses_warmstart)
        self._workflow, self._uploads = workflow, Uploads(files)
        by_name = {worker.name: worker for worker in self._workers}
        self._has_jobs.set()
        while not self._jobs.finished:
            ended = self._wait_for(EndedJob)
            self._jobs.end(ended.job, succeeded=ended.result.error is None)
            yield ended
            by_name[str(ended.worker)].discard(ended.result.files)

    def summaries(self) -> list[dict[str, Any]]:
        found = []
        for worker in filter(self._ready.__contains__, self._workers):
            with suppress(Lost):
                counters = worker.counters()
                reasons = worker.uncompiled() if counters.get("eager_calls") else []
                found.append({"name": worker.name, "counters": counters, "uncompiled": reasons})
        return found

    def close(self) -> None:
        self._closed = True
        self._has_jobs.set()
        for worker in self._workers:
            worker.close()

    def _wait_for(self, kind: type[_Event]) -> _Event:
        while True:
            try:
                event = self._events.get(timeout=_WAKE_EVERY)
            except queue.Empty:
                continue
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, kind):
                return event

    def _serve(self, worker: Worker) -> None:
        try:
            while not self._closed:
                self._start(worker)
                self._has_jobs.wait()
                with suppress(Lost):
                    return self._work(worker)
        except CannotStart as error:
            who = f"{worker.name} cannot start: " if len(self._workers) > 1 else ""
            if next(self._given_up) == len(self._workers):
                self._events.put(CannotStart(f"{who}{error}"))
            elif not self._closed:
                self._say(f"{who}{error}. The others go on.")
        except BaseException as error:  # the owner would wait for this thread for ever
            self._events.put(error)

    def _start(self, worker: Worker) -> None:
        for _ in range(_TRIES_TO_START):
            try:
                worker.start()
                if not self._has_jobs.is_set():
                    self._events.put(Ready(worker, worker.node_types()))
                return self._ready.add(worker)
            except Lost as error:
                cause = str(error)
        raise CannotStart(cause)

    def _work(self, worker: Worker) -> None:
        """Keeps one job queued behind the running one, so that the GPU never waits for us."""
        queued: deque[Job] = deque()
        prompt_ids: deque[str] = deque()
        try:
            while not self._closed and (queued or not self._jobs.finished):
                job = None
                if not queued:
                    job = self._jobs.take(worker.name)
                # A job that was lost runs alone, so that another crash is its own.
                elif len(queued) == 1 and not self._losses[queued[0]]:
                    job = self._jobs.take_ahead(worker.name)
                if job is not None:
                    queued.append(job)
                    try:
                        prompt_ids.append(worker.submit(self._request(job, worker)))
                    except Rejected as error:
                        self._events.put(EndedJob(queued.pop(), Result(str(error)), worker.name))
                elif queued:
                    if self._jobs.is_awaited(queued[0]):
                        watch = partial(self._watch_pilot, worker, queued[0])
                        threading.Thread(target=watch, daemon=True).start()
                    result = worker.result(prompt_ids.popleft())
                    self._events.put(EndedJob(queued.popleft(), result, worker.name))
        except Lost as error:
            self._ready.discard(worker)
            self._uploads.forget(worker)
            if not self._closed:
                self._say(f"{worker.name} was lost: {error}. Its jobs are tried again.")
            for job in queued:
                self._retry(job, worker, error)
            raise

    def _watch_pilot(self, worker: Worker, job: Job) -> None:
        """With a warm store, the others wait for one step of it, and not for a whole video."""
        with suppress(Lost):
            before = Counter(worker.counters())
            while not self._closed and self._jobs.is_awaited(job):
                time.sleep(_WAKE_EVERY)
                if (added := Counter(worker.counters()) - before)["traces"]:
                    return
                if added["compiled_calls"]:
                    self._jobs.stop_awaiting(job)

    def _request(self, job: Job, worker: Worker) -> Request:
        # ComfyUI lists a folder for each file that it saves there, so each has few.
        prefix = f"{self._prefix}/{job.number // 100:03}/{job.number:05}"
        return self._workflow.request(self._uploads.sent(job.values, worker), prefix)

    def _retry(self, job: Job, worker: Worker, error: Lost) -> None:
        self._losses[job] += 1
        if self._losses[job] < MAX_LOSSES:
            self._jobs.give_back(job)
        else:
            cause = f"its worker was lost {MAX_LOSSES} times: {error}"
            self._events.put(EndedJob(job, Result(cause), worker.name))
