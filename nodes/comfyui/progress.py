"""Tells the user about one run of one of our nodes: what it waits for, how it went, its times."""

import os
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from warmstart.base.status import IN_BACKGROUND, ModelReport, State

from .compat import Capability, capabilities
from .jobs import current_job, server
from .listener import Call, Effort, Job, LineState
from .prompts import file_behind
from .services import services
from .stopwatch import Stopwatch

#: Of each kind, a brief run makes this many calls, or fewer once it has taken that long.
_BRIEF_CALLS, _FEWEST_CALLS, _BRIEF_SECONDS = 6, 2, 15


class Progress:
    def __init__(self, node_id: str | None) -> None:
        self._job = capabilities.attempt(Capability.PROGRESS, current_job, Job())
        #: The panel asked for the time without us, so the model must run as it then would.
        self.measuring = self._job.measuring
        self._node_id = None if self.measuring else node_id
        self._shown: str | None = None
        self._busy, self._begun = False, time.monotonic()
        self._calls: Counter[Hashable] = Counter()
        self._stopwatches: dict[ModelReport, Stopwatch] = {}

    def note_return(self, kind: str, patcher: Any) -> None:
        """The node returns a "MODEL" or a "VAE". The user hears if it is used without us."""
        if self._node_id is not None:
            services.listener.note_return(self._job, self._node_id, kind, patcher)

    def note_use(self, kind: str) -> None:
        services.listener.note_use(self._job, kind)

    def note_forecasts(self, skipped: int, calls: int) -> None:
        """At the end of an approximated run: how many of the sampler's calls were forecast."""
        services.listener.note_forecasts(self._job, skipped, calls)

    def follow(self, report: ModelReport, patcher: Any, title: str) -> None:
        """From now on the node's line and the panel show this model."""
        report.title = title
        file = _file_name(patcher) or file_behind(self._job.prompt or {}, self._node_id)
        report.file = file or report.file
        self._stopwatches.setdefault(report, Stopwatch(torch.device(report.device)))
        self._show_model(report)

    def has_enough(self, what: str, alike: Hashable) -> bool:
        """Whether such a call may be left out, since the panel's job has made enough of them."""
        if not self._job.brief:
            return False
        is_long = time.monotonic() - self._begun > _BRIEF_SECONDS
        return self._calls[what, alike] >= (_FEWEST_CALLS if is_long else _BRIEF_CALLS)

    @contextmanager
    def timed(self, report: ModelReport, what: str, alike: Hashable = None) -> Iterator[None]:
        """Wraps one call of a model that is followed. See `Call` for the arguments."""
        stopwatch, is_first = self._stopwatches[report], not self._calls
        self._calls[what, alike] += 1
        had_no_code, counters = report.state is State.WAITING or _is_unready(report), _setups()
        start = stopwatch.mark()
        yield
        if start is None:
            return
        effort = Effort.USUAL
        if not self.measuring:
            if self._busy or _setups() != counters:
                effort = Effort.SETTING_UP
            elif _is_unready(report):
                effort = Effort.UNREADY
            elif had_no_code and report.compiled_blocks:  # which was installed and checked
                effort = Effort.SETTING_UP
        call = Call(what, alike, effort, is_first)
        stopwatch.lap(start, partial(services.listener.add_time, self._job, report, call))

    def working(self, text: str) -> None:
        self._busy = True
        self.show(text, LineState.COMPILING)

    def settle(self, report: ModelReport) -> None:
        self._busy = False
        lines = [f"{report.compiled_blocks} of {report.blocks} blocks compiled"]
        lines += [f"{count} uncompiled: {reason}" for reason, count in report.uncompiled.items()]
        if self._changes_to("\n".join(lines)):
            self._show_model(report)

    def close(self) -> None:
        for stopwatch in self._stopwatches.values():
            stopwatch.close()
        if self._busy:
            self.show("Stopped before compiling had finished")

    def show(self, text: str, state: LineState = LineState.UNCOMPILED) -> None:
        if self._changes_to(text) and self._node_id is not None:
            services.listener.show_text(self._job, self._node_id, state, text)

    def _show_model(self, report: ModelReport) -> None:
        if self._node_id is not None:
            services.listener.show_model(self._job, self._node_id, report)

    def _changes_to(self, text: str) -> bool:
        """Clients without our script get ComfyUI's own kind of progress text."""
        changed, self._shown = text != self._shown, text
        if changed and self._node_id is not None and server() is not None:
            capabilities.attempt(Capability.PROGRESS, partial(self._send, text), None)
        return changed

    def _send(self, text: str) -> None:
        if not services.listener.serves(client := server().client_id):
            server().send_progress_text(text, self._node_id, client)


def _is_unready(report: ModelReport) -> bool:
    from warmstart.vae.reports import BEING_CHECKED  # late, since it imports the engine

    return IN_BACKGROUND in report.uncompiled or BEING_CHECKED in report.uncompiled


def _setups() -> int:
    counters = services.engine.status.snapshot()["counters"]
    return int(counters["cache_loads"] + counters["captures"])


def _file_name(patcher: Any) -> str:
    """ComfyUI's own loaders note how to load a model again."""
    match getattr(patcher, "cached_patcher_init", None):
        case (_, (str(path), *_), *_):
            return os.path.basename(path)
    return ""
