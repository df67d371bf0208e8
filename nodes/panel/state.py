"""Hears from running jobs, and gathers what the panel shows."""

import threading
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from typing import Any

from warmstart import doctor
from warmstart.base.status import IN_BACKGROUND, ModelReport
from warmstart.torchutil import toolchain

from ..comfyui import compat
from ..comfyui.jobs import rows_being_measured
from ..comfyui.listener import Job, LineState, Listener
from ..comfyui.services import services, store_folder
from .lines import Lines, Summary, summarise
from .lost import LostModels
from .push import Feed, Parts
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
        self._lock, self._lost = threading.Lock(), LostModels()
        self._times: weakref.WeakKeyDictionary[ModelReport, Times] = weakref.WeakKeyDictionary()
        self._listing: tuple[object, dict[str, Any]] | None = None

    def show_text(self, job: Job, node: str, state: LineState, text: str) -> None:
        self._lines.write(job, node, own=Summary(state, text))
        self.feed.wake()

    def show_model(self, job: Job, node: str, report: ModelReport) -> None:
        self._lines.write(job, node, model=report.id)
        self.feed.wake()

    def add_time(
        self, job: Job, report: ModelReport, what: str, way: object, milliseconds: float
    ) -> None:
        with self._lock:
            times = self._times.setdefault(report, Times())
        if job.measuring:
            times.add_eager(what, job.id, milliseconds)
        else:
            times.add(what, way, job, milliseconds)
        report.times = times.rows()

    def note_return(self, job: Job, node: str, kind: str, patcher: Any) -> None:
        self._lost.note_return(job, node, kind, patcher)

    def note_use(self, job: Job, kind: str) -> None:
        self._lost.note_use(job, kind)

    def look_back(self) -> None:
        compat.unless_changed(compat.Capability.PROGRESS, self._lost.look_at_last_job, None)

    def serves(self, client: object) -> bool:
        return self.feed.serves(client)

    def job_of(self, row: int) -> Job | None:
        """The job and the node that made the calls of a row of times."""
        with self._lock:
            return next(filter(None, (times.job_of(row) for times in self._times.values())), None)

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
        measured = rows_being_measured()
        workers = services.engine.queue.worker_pids if usable else []
        return brief, {
            "times": {
                model["id"]: [row | {"measuring": row["id"] in measured} for row in model["times"]]
                for model in models
                if summarise(model).settled
            },
            "compiles": now["compiles"],
            "messages": now["messages"],
            "checks": self.checks(),
            "store": self.store(),
            "memory": self.gauges.read(kept_bytes(now), workers),
        }


def _card(model: dict[str, Any]) -> dict[str, Any]:
    facts = {name: model[name] for name in ("id", "title", "file", "device", "detail")}
    if size := model["streamed_bytes"]:
        streamed = f"{size / 2**30:.1f} GiB of its weights are uploaded in each step"
        facts["detail"] = "; ".join(filter(None, (facts["detail"], streamed)))
    background = IN_BACKGROUND in model["uncompiled"]
    return facts | summarise(model)._asdict() | {"background": background}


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
