"""Runs a batch from its arguments to its summary."""

import argparse
import json
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from ..console import Outcome
from . import hiring, jobs, schedule, workflow
from .client import Finished
from .crew import Crew
from .jobs import Job, JobFile
from .launch import CannotStart
from .progress import Progress
from .results import Results
from .tables import Row
from .workflow import Workflow

INTERRUPTED = 130
_FAILURES_SHOWN = 20


def run(args: argparse.Namespace) -> Outcome:
    """Runs a workflow over a list of prompts, seeds or LoRAs."""
    hiring.check(args)
    saved = workflow.read(args.workflow)
    job_file = JobFile(args.jobs, args.encoding) if args.jobs else None
    folder = args.output or Path.cwd() / f"{args.workflow.stem}-output"
    batch, stopped, status = None, None, 1
    try:
        with ExitStack() as stack:
            progress = stack.enter_context(closing(Progress()))
            results = None if args.dry_run else stack.enter_context(closing(Results(folder)))
            logs = None if args.dry_run else folder
            workers = stack.enter_context(hiring.hired(args, logs, progress.say))
            stack.enter_context(_ending_like_ctrl_c())
            crew = stack.enter_context(closing(Crew(workers, progress.say)))
            flow = Workflow(saved, crew.node_types(), together=bool(args.ray))
            listed = jobs.make(flow, job_file.rows(flow) if job_file else [Row(1, {})], args.set)
            if results is None:
                return _listing(listed)
            batch = _Batch(listed, results, progress)
            batch.run(crew, flow)
    except KeyboardInterrupt:
        stopped, status = "it was interrupted", INTERRUPTED
    except CannotStart as error:
        stopped = str(error)
    except OSError as error:
        if batch is None:
            raise
        stopped = f"{folder} cannot be written to ({error.strerror})"
    if batch is None:
        return Outcome({"error": stopped}, [], status, complaint=stopped)
    return batch.summary(stopped, status)


@contextmanager
def _handling(handler: Callable[..., object], *signals: int) -> Iterator[None]:
    settable = signals if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in settable}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _ending_like_ctrl_c() -> AbstractContextManager[None]:
    """That is how schedulers and containers end a program."""
    return _handling(signal.default_int_handler, signal.SIGTERM)


@contextmanager
def _finished_first() -> Iterator[None]:
    """An interrupt waits for it, so that the summary counts what the folder has."""
    waiting: list[int] = []
    with _handling(lambda number, _: waiting.append(number), signal.SIGINT, signal.SIGTERM):
        yield
    for number in waiting:
        signal.raise_signal(number)


def _listing(listed: Sequence[Job]) -> Outcome:
    good = schedule.ordered([job for job in listed if not job.problem])
    bad = [job for job in listed if job.problem]
    lines = [
        f"{job.number}: {json.dumps(job.describe()['inputs'], ensure_ascii=False)}" for job in good
    ]
    lines += [_failure(job, job.problem) for job in bad]
    failures = [{"job": job.number, "line": job.line, "error": job.problem} for job in bad]
    return Outcome(
        {"jobs": [job.describe() for job in good], "failures": failures}, lines, bool(bad)
    )


def _failure(job: Job, cause: str | None) -> str:
    return f"Job {job.number} (line {job.line}) failed: {cause}"


class _Batch:
    def __init__(self, listed: Sequence[Job], results: Results, progress: Progress) -> None:
        self._results, self._progress, self._total = results, progress, len(listed)
        self._to_do = results.resume(listed)
        self._done: Counter[str | None] = Counter()  # by worker
        self._failures: list[dict[str, Any]] = []
        self._counters: dict[str, dict[str, int]] = {}
        self._started, self._seconds = time.monotonic(), 0.0

    def run(self, crew: Crew, flow: Workflow) -> None:
        self._progress.begin(self._total, self._total - len(self._to_do))
        for job in self._to_do:
            if job.problem:
                self._record(job, Finished(job.problem), None)
        for done in crew.run(flow, [job for job in self._to_do if not job.problem]):
            self._record(*done)
        self._counters = crew.counters()

    @_finished_first()
    def _record(self, job: Job, finished: Finished, worker: str | None) -> None:
        self._results.record(job, finished, worker)
        self._seconds = time.monotonic() - self._started
        if finished.error is None:
            self._done[worker] += 1
        else:
            self._failures.append({"job": job.number, "line": job.line, "error": finished.error})
            if len(self._failures) <= _FAILURES_SHOWN:
                self._progress.say(_failure(job, finished.error))
        self._progress.advance(failed=finished.error is not None)

    def summary(self, stopped: str | None, status: int) -> Outcome:
        done, failed = self._done.total(), len(self._failures)
        earlier, left = self._total - len(self._to_do), len(self._to_do) - done - failed
        counts = {"done earlier": earlier, "failed": failed, "not run": left}
        parts = [f"{done} of {self._total} jobs done in {self._seconds:.1f} s"]
        parts += [f"{count} {what}" for what, count in counts.items() if count]
        workers = [
            {"name": name, "jobs": self._done[name], "counters": counters}
            for name, counters in self._counters.items()
        ]
        lines = [*map(_about, workers), f"{', '.join(parts)}. See {self._results.path}"]
        data = {
            "jobs": self._total, "done": done, "done_earlier": earlier, "failed": failed,
            "not_run": left, "seconds": round(self._seconds, 3), "results": str(self._results.path),
            "failures": self._failures, "workers": workers, "error": stopped,
        }  # fmt: skip
        complaint = stopped and f"{stopped}. The same command resumes the run"
        return Outcome(data, lines, status if stopped else bool(failed), complaint)


def _about(worker: dict[str, Any]) -> str:
    counters, line = worker["counters"], f"{worker['name']}: {worker['jobs']} jobs"
    if counters.get("compiled_calls"):
        line += f", {counters['compiles']} regions compiled, {counters['cache_loads']} loaded"
    elif worker["jobs"]:
        line += ", without compiled code"
    if counters.get("eager_calls"):
        line += f", {counters['eager_calls']} calls of blocks uncompiled"
    return line
