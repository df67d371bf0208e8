"""What our nodes have to say, and their models' times. Jobs write to it, and the panel reads it."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmstart.base.status import ModelReport

from .jobs import Job
from .standing import standing
from .timing import Times

_MOST_LINES = 256


class _Line(NamedTuple):
    job: str | None
    models: tuple[int, ...] = ()
    state: str = ""
    text: str = ""  # takes the place of the models' standing


class Board:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[str, _Line] = {}
        self._times: weakref.WeakKeyDictionary[ModelReport, Times] = weakref.WeakKeyDictionary()

    @property
    def empty(self) -> bool:
        return not (self._lines or self._times)

    def write(
        self, job: Job, node: str, *, state: str = "", text: str = "", model: int | None = None
    ) -> None:
        """Node ids repeat between workflows, so a line belongs to both."""
        key = f"{job.workflow}/{node}"
        with self._lock:
            old = self._lines.pop(key, None)
            models = old.models if old is not None and old.job == job.id else ()
            if model is not None and model not in models:
                models = (*models, model)
            self._lines[key] = _Line(job.id, models, state, text)
            if len(self._lines) > _MOST_LINES:
                del self._lines[next(iter(self._lines))]

    def lines(self, models: list[dict[str, Any]]) -> dict[str, dict[str, str]]:
        by_id, shown = {model["id"]: model for model in models}, {}
        with self._lock:
            lines = dict(self._lines)
        for key, line in lines.items():
            if line.text:
                shown[key] = {"state": line.state, "text": line.text}
            elif own := [by_id[number] for number in line.models if number in by_id]:
                texts = [f"{m['title']}: {_words(m)}" if own[1:] else _words(m) for m in own]
                shown[key] = {"state": standing(own[0]).state, "text": ". ".join(texts)}
        return shown

    def times(self, report: ModelReport) -> Times:
        with self._lock:
            return self._times.setdefault(report, Times())

    def origin(self, row: int) -> Job | None:
        """The job and the node that made the calls of a row of times."""
        with self._lock:
            return next(filter(None, (times.origin(row) for times in self._times.values())), None)


def _words(model: Mapping[str, Any]) -> str:
    now = standing(model)
    return f"{now.text}: {'; '.join(now.reasons)}" if now.reasons else now.text
