"""Hears from running jobs, and gathers what the panel shows."""

from collections import Counter, deque
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from typing import Any

from warmstart import doctor
from warmstart.base.status import IN_BACKGROUND, ModelReport
from warmstart.torchutil import toolchain

from ..comfyui import compat
from ..comfyui.jobs import Stage, outcome
from ..comfyui.listener import Call, Job, LineState, Listener
from ..comfyui.prompts import Prompt
from ..comfyui.services import services, store_folder
from .compare import Comparison
from .lines import Lines, Summary, summarise, title_of
from .lost import LostModels
from .measure import Measurement, resume_job
from .push import Feed, Parts
from .side_jobs import Impossible
from .times import Times
from .vram import Gauges

_NO_STATUS: dict[str, Any] = {"models": [], "compiles": [], "messages": [], "compiling": 0}


def status() -> dict[str, Any]:
    from ..lora.cache import LoraCache

    services.listener.look_back()
    return services.engine.snapshot() | {"loras": services.ram_cache(LoraCache).snapshot()}


def kept_bytes(now: dict[str, Any]) -> Counter[str]:
    """Our optional memory, by device."""
    kept = Counter({"cpu": now["loras"]["bytes"] if "loras" in now else 0})
    for model in now["models"]:
        kept[model["device"]] += sum(model[f"{k}_bytes"] for k in ("graph", "copy", "pristine"))
    return kept


class Panel(Listener):
    """What it gathers is partly on the disk, so it is asked off the server's thread."""

    def __init__(self) -> None:
        self.feed, self.gauges, self._lines = Feed(self._read), Gauges(), Lines()
        self._lost, self._times = LostModels(), Times()
        self._measurements: deque[Measurement] = deque(maxlen=8)  # several may be in the queue
        self._comparison: Comparison | None = None
        self._listing: tuple[object, dict[str, Any]] | None = None

    def show_text(self, job: Job, node: str, state: LineState, text: str) -> None:
        self._lines.write(job, node, own=Summary(state, text))
        if self._comparison is not None:
            self._comparison.note_text(node, text)
        self.feed.wake()

    def show_model(self, job: Job, node: str, report: ModelReport) -> None:
        self._lines.write(job, node, model=report.id)
        self.feed.wake()

    def add_time(self, job: Job, report: ModelReport, call: Call, milliseconds: float) -> None:
        if job.id is not None and not job.is_side_job:
            self._times.add(job, report, call, milliseconds)
            if self._comparison is not None:
                self._comparison.let_go()
        for measurement in self._measurements.copy():
            if measurement.job.id == job.id:
                measurement.add(job, report, call, milliseconds)

    def note_forecasts(self, job: Job, skipped: int, calls: int) -> None:
        if not job.is_side_job:
            self._times.note_forecasts(job, skipped, calls)

    def reach(self, waypoint: str, values: list[Any]) -> list[Any]:
        for it in filter(None, (*self._measurements.copy(), self._comparison)):
            if visit := it.job.visits.pop(waypoint, None):
                return visit(values) or values
        return values

    def note_return(self, job: Job, node: str, kind: str, patcher: Any) -> None:
        self._lost.note_return(job, node, kind, patcher)

    def note_use(self, job: Job, kind: str) -> None:
        self._lost.note_use(job, kind)

    def look_back(self) -> None:
        compat.unless_changed(compat.Capability.PROGRESS, self._lost.look_at_last_job, None)
        self._times.fill_reports()

    def serves(self, client: object) -> bool:
        return self.feed.serves(client)

    def measure(self, row: int) -> dict[str, Any]:
        """Like the next two, it gives a body for ComfyUI's `POST /prompt`, or is `Impossible`."""
        if (timed := self._times.last_job_of(row=row)) is None:
            raise Impossible("that model is no longer loaded. Run its workflow again")
        if services.engine.queue.pending:
            raise Impossible("a compile would slow the measurement. Wait until it is over")
        if _is_running(timed.job):
            raise Impossible("its job has not finished")
        body = (measurement := Measurement(self._times, timed)).body()
        self._measurements.append(measurement)
        return body

    def resume(self) -> dict[str, Any]:
        models = status()["models"]
        stopped = [it["id"] for it in models if summarise(it).state is LineState.STOPPED]
        return resume_job(self._times, stopped)

    def compare(self, prompt: Prompt, kept: Prompt, workflow: str | None) -> dict[str, Any]:
        if self._comparison is not None and self._comparison.job.is_under_way:
            raise Impossible("another comparison is under way")
        body = (comparison := Comparison(kept, workflow)).body(prompt)
        self._comparison = comparison
        return body

    def _last_job(self) -> dict[str, Any] | None:
        """The figures of the last job that ran to its end."""
        for timed in self._times.newest_first():
            if timed.seconds is None and (end := outcome(timed.job.id)):
                timed.seconds = end.seconds if end.stage is Stage.DONE else None
            if timed.seconds is not None:
                own = [it for it in self._measurements.copy() if it.timed is timed]
                return self._times.figures(timed) | {
                    "measuring": any(it.job.is_under_way for it in own),
                    "problem": own[-1].problem if own else "",
                }
        return None

    def checks(self) -> list[dict[str, str]]:
        return [asdict(check) for check in (*_host_checks(), *self._machine_checks)]

    @cached_property
    def _machine_checks(self) -> list[doctor.Check]:
        """Safe beside a job: of a GPU they need only what torch has remembered for `Gauges`."""
        return doctor.examine(store_folder())

    def store(self) -> dict[str, Any]:
        """Read again only if its folders have changed."""
        if problem := toolchain.torch_problem():
            return {"error": problem}
        engine, stamp = services.engine, []
        for folder in (engine.store.regions, engine.store.kernel_folder):
            with suppress(OSError):
                stamp.append(folder.stat().st_mtime_ns)
        if (listing := self._listing) is None or listing[0] != stamp:
            try:
                listing = self._listing = stamp, engine.listing()
            except (OSError, ValueError) as error:
                return {"error": str(error)}
        return listing[1]

    def forget_store(self) -> None:
        self._listing = None

    def _read(self, is_open: bool) -> tuple[Parts, Parts]:
        # A page that only loads must not make the engine.
        usable = (is_open or self._lines or self._times) and not toolchain.torch_problem()
        now = status() if usable else _NO_STATUS
        models = [model for model in now["models"] if model["title"]]
        brief = {
            "lines": self._lines.read(models),
            "models": [_card(model) for model in models],
            "compiling": now["compiling"],
        }
        if not is_open:
            return brief, {}
        workers = services.engine.queue.worker_pids if usable else []
        return brief, {
            "job": self._last_job(),
            "saved": self._times.tally()._asdict(),
            "comparison": self._comparison and self._comparison.snapshot(),
            "histories": {model["id"]: model["compile_history"] for model in models},
            "compiles": now["compiles"],
            "messages": now["messages"],
            "checks": self.checks(),
            "store": self.store(),
            "memory": self.gauges.read(kept_bytes(now), workers),
        }


def _is_running(job: Job) -> bool:
    return (now := outcome(job.id)) is not None and now.stage is Stage.RUNNING


def _card(model: dict[str, Any]) -> dict[str, Any]:
    facts = {name: model[name] for name in ("id", "file", "device", "detail")}
    if size := model["streamed_bytes"]:
        streamed = f"{size / 2**30:.1f} GiB of its weights are uploaded in each step"
        facts["detail"] = "; ".join(filter(None, (facts["detail"], streamed)))
    background = IN_BACKGROUND in model["uncompiled"]
    return facts | summarise(model)._asdict() | {"title": title_of(model), "background": background}


def _host_checks() -> list[doctor.Check]:
    if toolchain.torch_problem():
        return []
    if problem := compat.problem():
        return [doctor.Check("ComfyUI", doctor.State.FAILED, problem)]
    off = compat.capabilities.off.items()
    warnings = [
        doctor.Check("ComfyUI", doctor.State.WARNING, f"{it.value}: {reason}") for it, reason in off
    ]
    return warnings or [doctor.Check("ComfyUI", doctor.State.OK, "compatible")]
