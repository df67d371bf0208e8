"""Makes jobs of a job file's rows and the command's settings, with each value of its own type."""

import functools
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ..base.checksum import digest
from .inputs import Input, Inputs, is_name_column
from .job_file import Row
from .workflow import Workflow

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "off", "0"), False)
_NUMBER = re.compile(r"[+-]?(\d{1,40}([.,]\d{0,40})?|[.,]\d{1,40})(e[+-]?\d{1,3})?", re.ASCII)
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


@dataclass(eq=False)
class Job:
    number: int
    line: int
    values: dict[Input, Any]
    label: str
    problem: str | None = None  # why it cannot even be queued
    key: str = ""  # what it makes, wherever in the file it stands

    def value(self, target: Input) -> Any:
        return self.values.get(target, target.saved)

    def describe(self) -> dict[str, Any]:
        inputs = {str(target): value for target, value in self.values.items()}
        return {"job": self.number, "name": self.label, "inputs": inputs}


def make(workflow: Workflow, rows: Iterable[Row], settings: Sequence[tuple[str, str]]) -> list[Job]:
    """A row's cells come before the settings, and those before the workflow's own values."""
    find = workflow.inputs.find
    convert = functools.cache(_convert)  # for text, which a long list repeats
    try:
        common = {find(name): convert(given, find(name)) for name, given in settings}
    except ValueError as error:
        raise ValueError(f"--set: {error}") from None
    jobs, seen = [], Counter[str]()
    for number, row in enumerate(rows, 1):
        job = Job(number, row.line, dict(common), "", row.problem)
        try:
            own = {}
            for target, column in workflow.inputs.find_columns(row.cells).items():
                given = row.cells[column]
                own[target] = (convert if isinstance(given, str) else _convert)(given, target)
            job.values |= own
            job.label = _label(row, own, job.values, workflow.inputs)
        except ValueError as error:
            job.problem = str(error)
        # Output folders resume by this key, so it must stay the same from release to release.
        changed = sorted((str(t), value) for t, value in job.values.items() if value != t.saved)
        essence = json.dumps([workflow.digest, changed, job.label, job.problem])
        seen[essence] += 1  # a row that stands twice is two jobs
        job.key = digest(f"{essence} {seen[essence]}")[:16]
        jobs.append(job)
    return jobs


def _label(row: Row, own: dict[Input, Any], chosen: dict[Input, Any], inputs: Inputs) -> str:
    """The job's name, or else the prefix that it asks for, or else its prompt or other text."""
    names = [cell for column, cell in row.cells.items() if is_name_column(column)]
    names += [value for target, value in chosen.items() if target.name == "filename_prefix"]
    texts = [target for target in own if target.kind == "STRING"]
    texts.sort(key=lambda target: (target not in inputs.called("prompt"), str(target)))
    return str([*names, *map(own.get, texts), ""][0])


def _convert(given: Any, target: Input) -> Any:
    """`given` is text, or a value from JSON. Ranges and files are for ComfyUI to check."""
    if isinstance(given, list | dict):  # ComfyUI would take a list for a link
        raise ValueError(f"{target} takes one value, not {json.dumps(given):.60}")
    text = given if isinstance(given, str) else json.dumps(given)
    try:
        if target.kind == "STRING":
            return text
        if target.kind == "COMBO":
            return _choice(text.strip(), target.choices)
        if target.kind == "BOOLEAN":
            return _truth(text.strip().lower())
        return _number(text.strip().lower().replace("\u2212", "-"), whole=target.kind == "INT")
    except ValueError as error:
        raise ValueError(f"{target} is {text!r:.60}, which {error}") from None


def _truth(text: str) -> bool:
    if text not in _TRUTH:
        raise ValueError("is neither true nor false")
    return _TRUTH[text]


def _number(text: str, *, whole: bool) -> int | float:
    if not _NUMBER.fullmatch(text):
        raise ValueError("is not a plain number")
    if (found := _MAY_BE_THOUSANDS.fullmatch(text)) and (whole or found[1] == ","):
        advice = "plain digits" if whole else "a decimal point"
        raise ValueError(f"may or may not be in thousands. Write it with {advice}")
    number = Decimal(text.replace(",", "."))
    if not whole:
        if math.isinf(float(number)):
            raise ValueError("is too large")
        return float(number)
    if number != int(number):
        raise ValueError("is not a whole number")
    if "e" in text and int(number.as_tuple().exponent) > 0:
        raise ValueError("has lost digits. In a spreadsheet, format the column as text")
    return int(number)


def _choice(text: str, choices: tuple[Any, ...]) -> Any:
    """A file may be named in any case, with either slash, and without its extension."""
    if text in choices:
        return text
    wanted = _loosely(text)
    close = [choice for choice in choices if _loosely(str(choice)) == wanted]
    close = close or [c for c in choices if _loosely(str(c)).rpartition(".")[0] == wanted != ""]
    if len(close) > 1:
        raise ValueError(f"fits both {close[0]} and {close[1]}")
    return close[0] if close else text


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()
