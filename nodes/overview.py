"""Gathers what the panel shows. It reads the disk, so it runs off the server's thread."""

from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from warmstart import doctor
from warmstart.base.status import IN_BACKGROUND
from warmstart.torchutil import toolchain

from .comfyui import compat
from .feed import Parts
from .gauges import Gauges
from .jobs import rows_being_measured
from .process import board, cards, engine, errands, loras, store_folder
from .standing import standing

_NO_STATUS: dict[str, Any] = {"models": [], "compiles": [], "messages": [], "compiling": 0}


def status() -> dict[str, Any]:
    return engine().snapshot() | {"loras": loras().snapshot()}


def kept_bytes(now: dict[str, Any]) -> Counter[str]:
    """Our optional memory, by device."""
    kept = Counter({"cpu": now["loras"]["bytes"] if "loras" in now else 0})
    for model in now["models"]:
        kept[model["device"]] += sum(model[f"{k}_bytes"] for k in ("graph", "copy", "pristine"))
    return kept


class Overview:
    def __init__(self) -> None:
        self._gauges = Gauges(cards(), errands())
        self._checks: list[doctor.Check] | None = None
        self._listing: tuple[object, dict[str, Any]] | None = None

    def forget_store(self) -> None:
        self._listing = None

    def read(self, panel: bool) -> tuple[Parts, Parts]:
        # A page that only loads must not make the engine.
        usable = (panel or not board().empty) and not toolchain.torch_problem()
        now = status() if usable else _NO_STATUS
        models = [model for model in now["models"] if model["title"]]
        brief = {
            "lines": board().lines(models),
            "models": [_card(model) for model in models],
            "compiling": now["compiling"],
        }
        if not panel:
            return brief, {}
        measured = rows_being_measured()
        return brief, {
            "times": {
                model["id"]: [row | {"measuring": row["id"] in measured} for row in model["times"]]
                for model in models
                if standing(model).settled
            },
            "compiles": now["compiles"],
            "messages": now["messages"],
            "checks": self.checks(),
            "store": self.store(),
            "memory": self._gauges.read(
                kept_bytes(now), engine().queue.worker_pids if usable else []
            ),
        }

    def checks(self) -> list[dict[str, str]] | None:
        """None until there has been a moment to look at the GPU."""
        if self._checks is None:
            errands().ask(self._examine)
        if self._checks is None:
            return None
        return [asdict(check) for check in (*_host_checks(), *self._checks)]

    def _examine(self) -> None:
        checks = doctor.examine(store_folder())
        if not toolchain.torch_problem():
            from warmstart.torchutil import environment

            environment.local_machines()  # it is remembered, so listing the store calls no CUDA
        self._checks = checks

    def store(self) -> dict[str, Any] | None:
        """Read again only if its folders have changed. None until the machine is known."""
        if self._checks is None:
            return None
        if problem := toolchain.torch_problem():
            return {"error": problem}
        stamp = []
        for folder in (engine().store.regions, engine().store.kernel_folder):
            with suppress(OSError):
                stamp.append(folder.stat().st_mtime_ns)
        if (listing := self._listing) is None or listing[0] != stamp:
            try:
                listing = self._listing = stamp, engine().listing()
            except (OSError, ValueError) as error:
                return {"error": str(error)}
        return listing[1]


def _card(model: dict[str, Any]) -> dict[str, Any]:
    facts = {name: model[name] for name in ("id", "title", "file", "device", "detail")}
    return facts | standing(model)._asdict() | {"background": IN_BACKGROUND in model["uncompiled"]}


def _host_checks() -> list[doctor.Check]:
    if toolchain.torch_problem():
        return []
    if problem := compat.problem():
        return [doctor.Check("ComfyUI", "failed", problem)]
    off = compat.capabilities.off.items()
    warnings = [doctor.Check("ComfyUI", "warning", f"{it.value}: {reason}") for it, reason in off]
    return warnings or [doctor.Check("ComfyUI", "ok", "compatible")]
