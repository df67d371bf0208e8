"""Keeps every worker busy, on a thread of its own, and hands a lost worker's jobs to the rest."""

import queue
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .client import Finished, Lost, Rejected
from .jobs import Job
from .launch import CannotStart
from .schedule import Schedule
from .workers import SUBFOLDER, Worker
from .workflow import Workflow

MAX_LOSSES = 3
_TRIES_TO_START = 3
_WAKE_EVERY = 0.5  # seconds; on Windows, Ctrl+C does not end a wait


class Done(NamedTuple):
    job: Job
    finished: Finished
    worker: str


class Crew:
    """Only the thread that owns it sees results, so each job is recorded exactly once."""

    def __init__(self, workers: Sequence[Worker], say: Callable[[str], None]) -> None:
        self._workers, self._say = workers, say
        self._prefix = f"{SUBFOLDER}/{uuid.uuid4().hex[:8]}"
        # It is short, so that pictures do not pile up in memory before a slow disk.
        self._events: queue.Queue[object] = queue.Queue(maxsize=2 * len(workers))
        self._planned, self._closed = threading.Event(), False
        self._ready: set[Worker] = set()
        self._left = len(workers)
        for worker in workers:
            threading.Thread(target=self._serve, args=(worker,), daemon=True).start()

    def node_types(self) -> dict[str, Any]:
        """From whichever worker is ready first."""
        while not isinstance(event := self._next_event(), dict):
            pass
        return event

    def run(self, workflow: Workflow, jobs: Sequence[Job]) -> Iterator[Done]:
        """Raises `CannotStart` when no worker is left."""
        self._workflow, self._schedule = workflow, Schedule(jobs, len(self._workers))
        self._planned.set()
        while not self._schedule.finished:
            if isinstance(event := self._next_event(), Done):
                self._schedule.settle()
                yield event

    def counters(self) -> dict[str, dict[str, int]]:
        found = {}
        for worker in filter(self._ready.__contains__, self._workers):
            with suppress(Lost):
                found[worker.name] = worker.counters()
        return found

    def close(self) -> None:
        self._closed = True
        self._planned.set()
        for worker in self._workers:
            worker.close()

    def _next_event(self) -> object:
        try:
            event = self._events.get(timeout=_WAKE_EVERY)
        except queue.Empty:
            return None
        if isinstance(event, CannotStart) and self._left > 1:
            self._left -= 1
            self._say(f"{event}. The others go on.")
        elif isinstance(event, BaseException):
            raise event
        elif isinstance(event, str):
            self._say(event)
        return event

    def _serve(self, worker: Worker) -> None:
        try:
            finished = False
            while not finished and self._start(worker):
                finished = self._work(worker)
        except CannotStart as error:
            who = f"{worker.name} cannot start: " if len(self._workers) > 1 else ""
            self._events.put(CannotStart(f"{who}{error}"))
        except BaseException as error:  # the owner would wait for this thread for ever
            self._events.put(error)

    def _start(self, worker: Worker) -> bool:
        for tries_left in reversed(range(_TRIES_TO_START)):
            if self._closed:
                break
            try:
                worker.start()
                if not self._planned.is_set():
                    self._events.put(worker.node_types())
                self._ready.add(worker)
                return self._planned.wait()
            except Lost as error:
                if not tries_left:
                    raise CannotStart(str(error)) from None
        return False

    def _work(self, worker: Worker) -> bool:
        """True at the end of the jobs, and False if the worker was lost."""
        queued: deque[Job] = deque()
        tickets: deque[str] = deque()
        try:
            while not self._closed:
                if not queued:
                    if (job := self._schedule.take(worker.name)) is None:
                        break
                elif len(queued) > 1 or queued[0].losses:  # alone, so that a crash is its own
                    job = None
                else:
                    job = self._schedule.take_ahead(worker.name)
                if job is None:
                    finished = worker.result(tickets.popleft())
                    self._events.put(Done(queued.popleft(), finished, worker.name))
                    continue
                queued.append(job)
                # ComfyUI lists a folder for each file that it saves there.
                prefix = f"{self._prefix}/{job.number // 100:03}/{job.number:05}"
                prompt = self._workflow.prompt(job.values, prefix)
                try:
                    tickets.append(worker.submit(prompt))
                except Rejected as error:
                    self._events.put(Done(queued.pop(), Finished(str(error)), worker.name))
        except Lost as error:
            self._ready.discard(worker)
            self._events.put(f"{worker.name} was lost: {error}. Its jobs are tried again.")
            for job in queued:
                self._lose(job, worker, error)
            return False
        return True

    def _lose(self, job: Job, worker: Worker, error: Lost) -> None:
        job.losses += 1
        if job.losses < MAX_LOSSES:
            self._schedule.give_back(job)
        else:
            cause = f"its worker was lost {job.losses} times: {error}"
            self._events.put(Done(job, Finished(cause), worker.name))
