"""Makes jobs of a job file's rows and the command's settings."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from . import keys, values
from .graph import wildcards
from .graph.inputs import Input
from .graph.workflow import Workflow
from .tables.columns import Columns, Row

_TAG = re.compile(r"<(lora|lyco|hypernet):[^<>]*>", re.IGNORECASE)


@dataclass(eq=False, slots=True)
class Job:
    number: int
    line: int
    values: dict[Input, Any]
    label: str = ""
    problem: str | None = None  # why it cannot even be queued
    key: str = ""  # what it makes, wherever in the file it stands
    run: int = 0  # the same, whatever it is called
    is_named: bool = False  # by the user
    carried: Mapping[str, Any] | None = None  # its cells that set nothing

    def value(self, target: Input) -> Any:
        return self.values.get(target, target.saved)

    def describe(self) -> dict[str, Any]:
        inputs = {target.id: value for target, value in self.values.items()}
        described = {"job": self.number, "name": self.label, "inputs": inputs}
        return described | {"carried": self.carried} if self.carried else described


def make(
    workflow: Workflow, runs: keys.Runs, columns: Columns, rows: Iterable[Row],
    settings: Sequence[tuple[str, str]] = (), folder: Path | None = None,
) -> list[Job]:  # fmt: skip
    """A row's cells come before the settings, and those before the workflow's own values.

    `folder` is the job file's.
    """
    maker = _Maker(workflow, columns, settings, folder)
    jobs, seen = [], Counter[str]()
    for number, row in enumerate(rows, 1):
        job = Job(number, row.line, dict(maker.common), problem=row.problem)
        try:
            maker.fill(job, row)
        except ValueError as error:
            job.problem = str(error)
        job.run = 0 if job.problem else runs.of(job.values)
        job.key = first = keys.key(job.run, job.problem or job.label, 1)
        seen[first] += 1
        if seen[first] > 1:  # a row that stands twice is two jobs
            job.key = keys.key(job.run, job.problem or job.label, seen[first])
        for target in workflow.with_wildcards:  # which follow from the workflow and the seed
            if target not in job.values:
                job.values[target] = wildcards.as_in_browser(target.saved, maker.chooser(job))
        jobs.append(job)
    return jobs


class _Maker:
    def __init__(
        self, workflow: Workflow, columns: Columns, settings: Sequence[tuple[str, str]],
        folder: Path | None,
    ) -> None:  # fmt: skip
        self._workflow, self._columns, inputs = workflow, columns, workflow.inputs
        self._seeds = [target for group in inputs.called("seed") for target in group]
        self._prompts = {target for group in inputs.called("prompt") for target in group}
        self._reads_tags = functools.cache(workflow.reads_lora_tags)
        self._convert = functools.partial(values.convert, folders=[*filter(None, [folder]), Path()])
        self._choose = functools.cache(self._convert)
        self.common: dict[Input, Any] = {}
        try:
            groups = [(columns.find(name), given) for name, given in settings]
            for group, given in sorted(groups, key=lambda it: len(it[0]), reverse=True):
                self.common |= {it: values.convert(given, it, [Path()]) for it in group}
        except ValueError as error:
            raise ValueError(f"--set: {error}") from None

    def fill(self, job: Job, row: Row) -> None:
        targets, name, carried = self._columns.meaning(tuple(row.cells))
        if carried:
            job.carried = {column: row.cells[column] for column in carried}
        if name is not None:
            job.label, job.is_named = str(row.cells[name]), True
        for target, column in targets.items():
            given = row.cells[column]
            repeats = target.kind in ("COMBO", "FLOAT") and type(given) is str
            job.values[target] = (self._choose if repeats else self._convert)(given, target)
        for target, value in job.values.items():
            if target.kind == "STRING" and ("{" in value or "<" in value):
                job.values[target] = self._resolved(value, target, job)
        if name is None:
            job.label = self._label(job, targets)

    def chooser(self, job: Job) -> wildcards.Chooser:
        return wildcards.by_seed(job.value(self._seeds[0]) if self._seeds else None)

    def _resolved(self, text: str, target: Input, job: Job) -> str:
        """Only prompts: a pattern or a formula may have the same signs."""
        is_prose = target in self._workflow.inputs.prose
        wanted = target.settings.get("dynamicPrompts")
        # A pack that switches the browser's wildcards off has its own.
        if wanted or (is_prose and not (wanted is False and self._workflow.is_from_pack(target))):
            text = wildcards.in_cell(text, self.chooser(job))
        if (is_prose or wanted) and (tag := _TAG.search(text)) and not self._reads_tags(target):
            raise ValueError(
                f"{target} has the tag {tag[0]:.80}, which ComfyUI would read as words. Give the "
                "workflow a LoRA loader, and name the LoRA in a column `lora`"
            )
        return text

    def _label(self, job: Job, own: Mapping[Input, str]) -> str:
        """The prefix that it asks for, or else its picture, or else its prompt or other text."""
        best: tuple[int, str, Input] | None = None
        for target in job.values:
            if target.name == "filename_prefix":
                rank = 0
            elif target.upload:
                is_mask = "mask" in target.name or target.makes == {"MASK"}
                rank = (1 if target in own else 5) + is_mask
            elif target.kind == "STRING" and target in own:
                rank = 3 if target in self._prompts else 4
            else:
                continue
            if best is None or (rank, target.id) < best[:2]:
                best = rank, target.id, target
        if best is None:
            return ""
        value = str(job.values[best[2]])
        return PureWindowsPath(value).stem if best[2].upload else value
