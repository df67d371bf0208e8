"""Tells the user about one run of one of our nodes: what it waits for, how it went, its times."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from warmstart.base.status import ModelReport

from .compat import Capability, capabilities
from .jobs import current_job, server
from .listener import Job, LineState
from .services import services
from .stopwatch import Stopwatch


class Progress:
    def __init__(self, node_id: str | None) -> None:
        self._job = capabilities.attempt(Capability.PROGRESS, current_job, Job())
        #: The panel asked for eager's time, so the model must run as it would without us.
        self.measuring = self._job.measuring
        self._node_id = None if self.measuring else node_id
        self._shown: str | None = None
        self._busy = False
        self._stopwatches: dict[ModelReport, Stopwatch] = {}

    def note_return(self, kind: str, patcher: Any) -> None:
        """The node returns a "MODEL" or a "VAE". The user hears if it is used without us."""
        if self._node_id is not None:
            services.listener.note_return(self._job, self._node_id, kind, patcher)

    def note_use(self, kind: str) -> None:
        services.listener.note_use(self._job, kind)

    def follow(self, report: ModelReport, patcher: Any, title: str) -> None:
        """From now on the node's line and the panel show this model."""
        report.title, report.file = title, _file_name(patcher)
        self._stopwatches.setdefault(report, Stopwatch(torch.device(report.device)))
        self._show_model(report)

    @contextmanager
    def timed(self, report: ModelReport, what: str) -> Iterator[None]:
        """Wraps one call of a model that is followed. Calls are compared if `what` is the same."""
        stopwatch = self._stopwatches[report]
        start = stopwatch.mark()
        yield
        if start is not None:
            way = (report.compiled_blocks, report.replay_state)
            stopwatch.lap(start, partial(services.listener.add_time, self._job, report, what, way))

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


def _file_name(patcher: Any) -> str:
    """ComfyUI's own loaders note how to load a model again."""
    match getattr(patcher, "cached_patcher_init", None):
        case (_, (str(path), *_), *_):
            return os.path.basename(path)
    return ""
