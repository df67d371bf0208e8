"""Tells the user about one run of one of our nodes: what it waits for, how it went, its times."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from warmstart.base.status import ModelReport

from .comfyui.compat import Capability, capabilities
from .jobs import Job, current_job, server
from .process import board, errands, feed
from .timing import Stopwatch


class Progress:
    def __init__(self, node_id: str | None) -> None:
        self._job = capabilities.attempt(Capability.PROGRESS, current_job, Job())
        self._thread = threading.get_ident()
        #: The panel asked for eager's time, so the model must run as it would without us.
        self.measuring = self._job.measuring
        self._node_id = None if self.measuring else node_id
        self._shown: str | None = None
        self._busy = False
        self._stopwatches: dict[ModelReport, Stopwatch] = {}

    def follow(self, report: ModelReport, patcher: Any, title: str) -> None:
        """From now on the node's line and the panel show this model."""
        report.title, report.file = title, _file_name(patcher)
        self._stopwatches.setdefault(report, Stopwatch(torch.device(report.device)))
        self._write(model=report.id)

    @contextmanager
    def timed(self, report: ModelReport, what: str) -> Iterator[None]:
        """Wraps one call of a model that is followed. Calls are compared if `what` is the same."""
        stopwatch, times = self._stopwatches[report], board().times(report)
        start = stopwatch.mark()
        yield
        if start is None:
            return
        way = (report.compiled_blocks, report.replay_state)

        def note(milliseconds: float) -> None:
            if self.measuring:
                times.add_eager(what, self._job.id, milliseconds)
            else:
                times.add(what, way, self._job, milliseconds)
            report.times = times.rows()

        stopwatch.lap(start, note)
        if threading.get_ident() == self._thread:  # else another GPU's thread may be capturing
            errands().run()

    def working(self, text: str) -> None:
        self._busy = True
        self.show(text, "compiling")

    def settle(self, report: ModelReport) -> None:
        self._busy = False
        lines = [f"{report.compiled_blocks} of {report.blocks} blocks compiled"]
        lines += [f"{count} uncompiled: {reason}" for reason, count in report.uncompiled.items()]
        if self._changes_to("\n".join(lines)):
            self._write(model=report.id)

    def close(self) -> None:
        for stopwatch in self._stopwatches.values():
            stopwatch.close()
        if self._busy:
            self.show("Stopped before compiling had finished")

    def show(self, text: str, state: str = "uncompiled") -> None:
        if self._changes_to(text):
            self._write(state=state, text=text)

    def _changes_to(self, text: str) -> bool:
        """Clients without our script get ComfyUI's own kind of progress text."""
        changed, self._shown = text != self._shown, text
        if changed and self._node_id is not None and server() is not None:
            capabilities.attempt(Capability.PROGRESS, partial(self._send, text), None)
        return changed

    def _send(self, text: str) -> None:
        if not feed().serves(client := server().client_id):
            server().send_progress_text(text, self._node_id, client)

    def _write(self, **line: Any) -> None:
        if self._node_id is not None:
            board().write(self._job, self._node_id, **line)
            feed().wake()


def _file_name(patcher: Any) -> str:
    """ComfyUI's own loaders note how to load a model again."""
    match getattr(patcher, "cached_patcher_init", None):
        case (_, (str(path), *_), *_):
            return os.path.basename(path)
    return ""
