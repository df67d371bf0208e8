"""Makes jobs of a job file's rows and the command's settings."""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.checksum import digest
from . import tables, text, values
from .inputs import Input, Inputs, plain
from .tables import Row
from .workflow import Workflow

MAX_JOBS = 100_000
_NAME = "name"  # the column that names a job's files


@dataclass(eq=False)
class Job:
    number: int
    line: int
    values: dict[Input, Any]
    label: str
    problem: str | None = None  # why it cannot even be queued
    key: str = ""  # what it makes, wherever in the file it stands
    losses: int = 0  # how often its worker died

    def describe(self) -> dict[str, Any]:
        inputs = {str(target): value for target, value in self.values.items()}
        return {"job": self.number, "name": self.label, "inputs": inputs}


class JobFile:
    """It is read at once, and understood when ComfyUI has said what the inputs are."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        remedy = "Save it as CSV UTF-8, or name its encoding, as in --encoding cp1252"
        self._content = text.read(path, encoding, remedy)

    def rows(self, workflow: Workflow) -> list[Row]:
        def is_column(name: str) -> bool:
            return plain(name) == _NAME or bool(workflow.inputs.called(name))

        try:
            table = tables.split(self._content, self._path.suffix.lower(), is_column)
            _targets(table.columns, workflow.inputs.find)
            rows = list(itertools.islice(table.rows, MAX_JOBS + 1))
        except ValueError as error:
            raise ValueError(f"{self._path.name}: {error}") from None
        if not rows:
            raise ValueError(f"{self._path.name} has no jobs")
        if len(rows) > MAX_JOBS:
            raise ValueError(f"{self._path.name} has more than {MAX_JOBS:,} jobs. Split it")
        return rows


def make(workflow: Workflow, rows: Iterable[Row], settings: Sequence[tuple[str, str]]) -> list[Job]:
    """A row's cells come before the settings, and those before the workflow's own values."""
    find = functools.cache(workflow.inputs.find)
    convert = functools.cache(values.convert)  # for text, which a long list repeats
    try:
        common = {find(name): convert(given, find(name)) for name, given in settings}
    except ValueError as error:
        raise ValueError(f"--set: {error}") from None
    jobs, seen = [], Counter[str]()
    for number, row in enumerate(rows, 1):
        job = Job(number, row.line, dict(common), "", row.problem)
        try:
            own = {}
            for name, target in _targets(row.cells, find).items():
                given = row.cells[name]
                own[target] = (convert if isinstance(given, str) else values.convert)(given, target)
            job.values |= own
            job.label = _label(row, own, job.values, workflow.inputs)
        except ValueError as error:
            job.problem = str(error)
        changed = sorted((str(t), value) for t, value in job.values.items() if value != t.saved)
        essence = json.dumps([workflow.digest, changed, job.label, job.problem])
        seen[essence] += 1  # a row that stands twice is two jobs
        job.key = digest(f"{essence} {seen[essence]}")[:16]
        jobs.append(job)
    return jobs


def _targets(names: Iterable[str], find: Callable[[str], Input]) -> dict[str, Input]:
    named: dict[Input, str] = {}
    for name in names:
        if plain(name) != _NAME:
            if (target := find(name)) in named:
                raise ValueError(f"{named[target]!r} and {name!r} both set {target}")
            named[target] = name
    return {name: target for target, name in named.items()}


def _label(row: Row, own: dict[Input, Any], chosen: dict[Input, Any], inputs: Inputs) -> str:
    """The job's name, or else the prefix that it asks for, or else its prompt or other text."""
    names = [cell for column, cell in row.cells.items() if plain(column) == _NAME]
    names += [value for target, value in chosen.items() if target.name == "filename_prefix"]
    texts = [target for target in own if target.kind == "STRING"]
    texts.sort(key=lambda target: (target not in inputs.called("prompt"), str(target)))
    return str([*names, *map(own.get, texts), ""][0])
