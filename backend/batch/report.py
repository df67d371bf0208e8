"""Tells the user how a batch goes: a bar in a terminal or lines in a log, and then a summary."""

import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..base.console import Outcome, printable
from .client import Result
from .job_queue import ordered
from .jobs import Job

_LINE_EVERY = 10.0  # seconds
_FAILURES_SHOWN = 20


class Report:
    def __init__(self) -> None:
        self.results_file: Path | None = None  # known once the jobs are
        self.workers: list[dict[str, Any]] = []  # see `Scheduler.summaries`
        self.notices: list[str] = []
        self._done: Counter[str | None] = Counter()  # by worker
        self._failures: list[dict[str, Any]] = []
        self._bar: Any = None

    def say(self, message: str) -> None:
        (print if self._bar is None else self._bar.write)(printable(message), file=sys.stderr)

    def notice(self, message: str) -> None:
        """About the user's files. A script finds it in the summary too."""
        self.notices.append(message)
        if len(self.notices) <= _FAILURES_SHOWN:
            self.say(message)

    def begin(self, results_file: Path, total: int, to_do: int) -> None:
        self._total, self._earlier, self._left = total, total - to_do, to_do
        self._started = self._last_result = self._last_line = time.monotonic()
        self.results_file = results_file
        if sys.stderr.isatty() and to_do:
            with suppress(ImportError):  # ComfyUI's Python has it
                from tqdm import tqdm

                self._bar = tqdm(total=total, initial=self._earlier, unit="job", dynamic_ncols=True)

    def count(self, job: Job, result: Result, worker: str | None) -> None:
        self._left -= 1
        self._last_result = now = time.monotonic()
        if result.error is None:
            self._done[worker] += 1
        else:
            self._failures.append(failure := _failure(job, result.error))
            if len(self._failures) <= _FAILURES_SHOWN:
                self.say(_failure_line(failure))
        failed = f"{len(self._failures)} failed" if self._failures else ""
        if self._bar is not None:
            self._bar.set_postfix_str(failed, refresh=False)
            self._bar.update()
        elif now - self._last_line > _LINE_EVERY or not self._left:
            self._last_line = now
            self.say(f"{self._total - self._left} of {self._total} jobs{failed and ', '}{failed}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def summary(self, stopped: str | None = None, exit_status: int = 1) -> Outcome:
        """`stopped` is why the run ended early, and `exit_status` is for that case."""
        if self.results_file is None:
            return Outcome({"error": stopped}, [], exit_status, complaint=stopped)
        done, failed = self._done.total(), len(self._failures)
        seconds = self._last_result - self._started
        others = {"done_earlier": self._earlier, "failed": failed, "not_run": self._left}
        parts = [f"{done} of {self._total} jobs done in {seconds:.1f} s"]
        parts += [f"{count} {what.replace('_', ' ')}" for what, count in others.items() if count]
        workers = [worker | {"jobs": self._done[worker["name"]]} for worker in self.workers]
        lines = [line for worker in workers for line in _worker_lines(worker)]
        lines.append(f"{', '.join(parts)}. See {self.results_file.with_name('index.html')}")
        data = {
            "jobs": self._total, "done": done, **others, "seconds": round(seconds, 3),
            "results": str(self.results_file), "failures": self._failures, "workers": workers,
            "notices": self.notices, "error": stopped,
        }  # fmt: skip
        complaint = stopped and f"{stopped}. The same command resumes the run"
        return Outcome(data, lines, exit_status if stopped else bool(failed), complaint)

    def dry_run(self, jobs: Sequence[Job], to_do: Sequence[Job]) -> Outcome:
        """Lists what is done, and then the rest in the order of running."""
        left, good = set(to_do), ordered([job for job in to_do if not job.problem])
        listed = [job.describe() | {"done": True} for job in jobs if job not in left]
        counts = {"done earlier": len(listed), "would run": len(good)}
        listed += [job.describe() | {"done": False} for job in good]
        failures = [_failure(job, job.problem) for job in to_do if job.problem]
        show = json.JSONEncoder(ensure_ascii=False).encode
        lines = [f"{it['job']}{' (done)' * it['done']}: {show(it['inputs'])}" for it in listed]
        lines += ["Job {job} (line {line}) would fail: {error}".format_map(it) for it in failures]
        counts["would fail"] = len(failures)
        parts = [f"{count} {what}" for what, count in counts.items() if count]
        lines.append(f"Of {_counted(len(jobs), 'job')}: {', '.join(parts)}.")
        data = {"jobs": listed, "failures": failures, "notices": self.notices}
        return Outcome(data, lines, bool(failures))


def _failure(job: Job, error: str) -> dict[str, Any]:
    return {"job": job.number, "line": job.line, "error": error}


def _failure_line(failure: dict[str, Any]) -> str:
    return "Job {job} (line {line}) failed: {error}".format_map(failure)


def _worker_lines(worker: dict[str, Any]) -> list[str]:
    counters, line = worker["counters"], f"{worker['name']}: {_counted(worker['jobs'], 'job')}"
    if counters.get("compiled_calls"):
        compiles = counters["compiles"]
        built = f"of which {_counted(compiles, 'region')} had to be compiled first"
        line += f", with compiled code, {built}" if compiles else ", with code compiled earlier"
    elif worker["jobs"]:
        line += ", without compiled code"
    return [line, *(f"  {sentence}." for sentence in worker["uncompiled"])]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
