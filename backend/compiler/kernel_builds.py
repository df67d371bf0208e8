"""Has workers build forms of our kernels and take timings, for runs that do not wait."""

import base64
import json
import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import kernels
from ..base.errors import NoCode, Unsupported, summary
from ..base.options import SAME_BITS, Options
from ..base.status import log
from ..host import Host
from ..kernels.binaries import Binary, Form, Target
from ..kernels.library import Library
from ..ops import attention_backends, attention_trial
from ..ops.tuning import Answer, Question, Tuner
from ..store.store import Store
from .queue import Cancelled, CompileFailed, CompileQueue, Job

_MOST_FAILURES = 3  # of one order, after which the process goes without it
_TRIAL_VRAM = 2**28  # bytes


class KernelBuilds:
    """All orders of a process, by the form or the question."""

    def __init__(self, store: Store, queue: CompileQueue) -> None:
        self.store, self.queue = store, queue
        self.jobs: dict[Hashable, Job] = {}
        self.ended: list[Job] = []
        self.failures: Counter[Hashable] = Counter()

    def for_run(
        self, host: Host, options: Options, note: Callable[[Job], None] = lambda _: None
    ) -> "RunOrders | None":
        """None if the run waits. `note` is told of each build that the run goes on without."""
        waits = not options.background or SAME_BITS in os.environ
        return None if waits else RunOrders(self, host, options, note)


class RunOrders:
    """See `ops.orders`."""

    def __init__(
        self, builds: KernelBuilds, host: Host, options: Options, note: Callable[[Job], None]
    ) -> None:
        self._builds, self._host, self._options, self._note = builds, host, options, note
        self._ended, self._cancels = set(builds.ended), builds.queue.cancels
        self.edition = len(self._ended)

    def is_late(self, wanted: Hashable) -> bool:
        job = self._builds.jobs.get(wanted)
        return job is not None and job not in self._ended

    def build(self, library: Library, forms: Sequence[Form]) -> None:
        if self._options.on_miss != "compile":
            raise NoCode("the store lacks some of Warmstart's kernels for it", for_now=True)
        for form in forms:
            if problem := self._given_up(form):
                library.refuse(form, problem)
                raise Unsupported(problem)
        if new := [form for form in forms if not self.is_late(form)]:
            task = {"run": _name(_build), "device": "cpu", "target": library.target, "forms": new}
            self._place(new, task, partial(_deliver_forms, library, new), vram=0)
        for form in filter(self.is_late, forms):
            self._note(self._builds.jobs[form])

    def measure(self, tuner: Tuner, question: Question, trial: dict[str, Any]) -> None:
        if not (self._given_up(question) or self.is_late(question)):
            task = {"run": _name(_measure), "device": str(question.device), "trial": trial}
            self._place([question], task, partial(_deliver_answer, tuner, question), _TRIAL_VRAM)

    def _given_up(self, wanted: Hashable) -> str | None:
        job = self._builds.jobs.get(wanted)
        if job is None or job not in self._ended or (failure := job.failure) is None:
            return None
        passing = isinstance(failure, CompileFailed) and failure.retryable
        worth_retrying = passing and self._builds.failures[wanted] < _MOST_FAILURES
        return None if worth_retrying else summary(failure)

    def _place(
        self, wanted: Sequence[Hashable], task: dict[str, Any], deliver: Callable[[Any], None],
        vram: int,
    ) -> None:  # fmt: skip
        builds = self._builds
        if builds.queue.cancels != self._cancels:
            return
        task |= {"kernel_folder": str(builds.store.kernel_folder)}
        job = Job(self._host, None, lambda reply, *_: deliver(json.loads(reply)), task, vram)

        def note_end(_: object) -> None:
            if job.failure is not None and not isinstance(job.failure, Cancelled):
                builds.failures.update(wanted)
                log.warning("Warmstart: a kernel was not built or timed: %s.", summary(job.failure))
            builds.ended.append(job)

        job.result.add_done_callback(note_end)
        builds.jobs.update(dict.fromkeys(wanted, job))
        builds.queue.submit(job)


def _deliver_forms(library: Library, forms: Sequence[Form], results: list[dict[str, str]]) -> None:
    for form, result in zip(forms, results, strict=True):
        if "problem" in result:
            library.refuse(form, result["problem"])
        else:
            library.add(form, Binary.from_bytes(base64.b64decode(result["binary"])))


def _deliver_answer(tuner: Tuner, question: Question, fields: list[Any]) -> None:
    tuner.note(question, Answer(*fields))


def _name(function: Callable[..., Any]) -> str:
    return f"{function.__module__}:{function.__name__}"


def _build(task: dict[str, Any]) -> tuple[bytes, str]:
    """In a worker. The binaries come back in its reply too, since a store may be read-only."""
    library, results = Library(Target(*task["target"]), Path(task["kernel_folder"])), []
    library.build(forms := list(map(Form.from_json, task["forms"])))
    for form in forms:
        try:
            results.append({"binary": base64.b64encode(library.binary(form).to_bytes()).decode()})
        except Unsupported as error:
            results.append({"problem": str(error)})
    return json.dumps(results).encode(), ""


def _measure(task: dict[str, Any]) -> tuple[bytes, str]:
    """In a worker."""
    device = torch.device(task["device"])
    own = attention_backends.PromptKernel.name in task["trial"]["names"]
    loaded = kernels.load(device, Path(task["kernel_folder"])) if own else None
    with torch.no_grad():
        answer = attention_trial.run(task["trial"], device, attention_backends.exact_ones(loaded))
    return json.dumps(answer).encode(), ""
