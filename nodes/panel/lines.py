"""Puts a model's report in a few words, and keeps the status line of each of our nodes."""

import re
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmstart.base.status import IN_BACKGROUND, State

from ..comfyui.listener import Job, LineState

CANCELLED = "compiling was cancelled"  # why a block has no code, if its run had waited for it
_MOST_LINES, _MOST_NAMED = 256, 2


class Summary(NamedTuple):
    state: LineState
    text: str
    reasons: tuple[str, ...] = ()

    @property
    def sentence(self) -> str:
        return f"{self.text}: {'; '.join(self.reasons)}" if self.reasons else self.text


def summarise(model: Mapping[str, Any]) -> Summary:
    """`model` is one of the status's `models`."""
    finished, total = model["compiles_finished"], model["compiles_total"]
    if finished < total:
        return Summary(LineState.COMPILING, f"Compiling {finished + 1} of {total}")
    waited = IN_BACKGROUND in model["uncompiled"]
    if model["state"] == State.WAITING or (waited and not total):  # a run's first step is under way
        return Summary(LineState.STARTING, "Starting")
    if CANCELLED in model["uncompiled"]:
        return Summary(LineState.STOPPED, "Compiling stopped", ("it was cancelled",))
    if waited:
        if failed := model["compiles_failed"]:
            reason = f"{failed} of {total} compiles were cancelled or failed"
            return Summary(LineState.STOPPED, "Compiling stopped", (reason,))
        return Summary(LineState.COMPILED, "Compiled. The next run uses it")
    if model["state"] == State.COMPILED:
        if model["from_store"]:
            return Summary(LineState.CACHED, "Loaded from cache", _callouts(model))
        return Summary(LineState.READY, "Ready", _callouts(model))
    reasons = tuple(
        f"{count} of {model['blocks']} blocks: {reason}" if model["blocks"] else reason
        for reason, count in model["uncompiled"].items()
    )
    if model["compiled_blocks"]:
        return Summary(LineState.PARTIAL, "Partly uncompiled", reasons + _callouts(model))
    return Summary(LineState.UNCOMPILED, "Uncompiled", reasons)


def title_of(model: Mapping[str, Any]) -> str:
    """ComfyUI's name for a family, as people write it: WAN21_T2V is WAN 2.1 T2V."""
    return re.sub(r"(?<=[A-Za-z])(\d)(\d)(?!\d)", r" \1.\2", model["title"]).replace("_", " ")


def _callouts(model: Mapping[str, Any]) -> tuple[str, ...]:
    """A LoRA that patches every layer would otherwise fill the node."""
    if not (callouts := model["callouts"]):
        return ()
    names = [*callouts][:_MOST_NAMED]
    if (more := len(callouts) - len(names)) > 0:
        names.append(f"{more} more")
    return (f"compiled around {' and '.join(names)}",)


class _Line(NamedTuple):
    job: str | None
    models: tuple[int, ...]
    own: Summary | None  # takes the place of the models' summaries


class Lines:
    """Jobs write to it, and the panel reads it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[str, _Line] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def write(
        self, job: Job, node: str, *, own: Summary | None = None, model: int | None = None
    ) -> None:
        """Node ids repeat between workflows, so a line belongs to both."""
        key = f"{job.workflow}/{node}"
        with self._lock:
            old = self._lines.pop(key, None)
            models = old.models if old is not None and old.job == job.id else ()
            if model is not None and model not in models:
                models = (*models, model)
            self._lines[key] = _Line(job.id, models, own)
            if len(self._lines) > _MOST_LINES:
                del self._lines[next(iter(self._lines))]

    def read(self, models: list[dict[str, Any]]) -> dict[str, dict[str, str]]:
        by_id, shown = {model["id"]: model for model in models}, {}
        with self._lock:
            lines = dict(self._lines)
        for key, line in lines.items():
            if line.own is not None:
                shown[key] = {"state": line.own.state, "text": line.own.text}
            elif ran := [by_id[number] for number in line.models if number in by_id]:
                texts = [summarise(model).sentence for model in ran]
                if len(ran) > 1:
                    texts = [f"{title_of(m)}: {text}" for m, text in zip(ran, texts, strict=True)]
                shown[key] = {"state": summarise(ran[0]).state, "text": ". ".join(texts)}
        return shown
