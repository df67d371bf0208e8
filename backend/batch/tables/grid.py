"""The axes that `--each` gives, and a job for each combination of their values."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from .. import text, values
from ..graph.inputs import Input
from ..graph.media import LocalFile, kind_of
from .columns import Columns, Row
from .delimited import Delimited
from .job_file import MAX_JOBS, REMEDY

_NUMBER = r" *(-?\d{1,40}(?:\.\d{1,40})?) *"
_RANGE = re.compile(rf"{_NUMBER}\.\.{_NUMBER}(?::{_NUMBER})?", re.ASCII)
_LISTS = (".txt", ".csv", ".lst", ".list")


class Axis(NamedTuple):
    name: str
    cells: list[str]


def axis(name: str, given: str, columns: Columns, encoding: str | None = None) -> Axis:
    try:
        group = columns.find(name)
        if not (cells := _cells(given, group[0], columns, encoding)):
            raise ValueError("it has no values")
        for cell, target in itertools.product(cells, group):
            values.convert(cell, target)
    except ValueError as error:
        raise ValueError(f"--each {name}: {error}") from None
    if group[0].upload:  # these are not meant from the job file's folder
        folders = [Path(given).parent] * given.lower().endswith(_LISTS) + [Path()]
        cells = [values.convert(cell, group[0], folders) for cell in cells]
    return Axis(name.strip(), cells)


def combined(rows: Sequence[Row], axes: Sequence[Axis], columns: Columns) -> Iterator[Row]:
    """The last axis changes fastest."""
    if (count := len(rows) * math.prod(len(it.cells) for it in axes)) > MAX_JOBS:
        raise ValueError(f"--each gives {count:,} jobs, and the limit is {MAX_JOBS:,}")
    if not axes:
        yield from rows
        return
    names = tuple(it.name for it in axes)
    varied = {columns.find(name) for name in names}
    columns.meaning(names)  # each only once
    for column in {column for row in rows for column in row.cells}:
        if varied.intersection(columns.inputs.called(column)):
            raise ValueError(f"the column {column!r} and --each set the same input")
    for row in rows:
        for cells in itertools.product(*(it.cells for it in axes)):
            yield row._replace(cells={**row.cells, **dict(zip(names, cells, strict=True))})


def _cells(given: str, target: Input, columns: Columns, encoding: str | None) -> list[str]:
    path = Path(os.path.expanduser(given))
    if path.suffix.lower() in _LISTS:
        return [line for _, line in text.lines(text.read(path, REMEDY, encoding))]
    if target.upload and given and os.path.isdir(path):
        return _pictures(path, target, columns)
    if target.kind == "COMBO" and (listed := _choices_in(given, path, target)):
        return listed
    items = [item for _, row in Delimited(given).rows(0, ",") for item in row if item]
    if target.kind not in ("INT", "FLOAT"):
        return items
    return [cell for item in items for cell in _range(item)]


def _pictures(folder: Path, target: Input, columns: Columns) -> list[str]:
    names = sorted((name for name in os.listdir(folder) if name[0] != "."), key=_natural)
    fitting = [n for n in names if kind_of(n) == target.upload and (folder / n).is_file()]
    if others := sorted({*names} - {*fitting}):
        columns.say(f"In {folder}, {len(others)} entries are left out, such as {others[0]!r}.")
    return [LocalFile.at((folder / name).absolute(), name) for name in fitting]


def _choices_in(given: str, path: Path, target: Input) -> list[str]:
    """The models in a folder, as ComfyUI's list names it or as a path on this machine."""
    choices = sorted(map(str, target.choices), key=_natural)
    if given in choices:
        return [given]  # even if it has a comma
    start = values.loosely(given).rstrip("/") + "/"
    if listed := [choice for choice in choices if values.loosely(choice).startswith(start)]:
        return listed
    files = tuple(it.as_posix() for it in path.absolute().iterdir()) if os.path.isdir(path) else ()
    return [c for c in choices if any(it.endswith("/" + c.replace("\\", "/")) for it in files)]


def _range(item: str) -> list[str]:
    """Both ends count."""
    if not (found := _RANGE.fullmatch(item)):
        return [item]
    first, last, step = (Decimal(number or 1) for number in found.groups())
    if not step or abs(last - first) / abs(step) >= MAX_JOBS:
        raise ValueError(f"{item} has more than {MAX_JOBS:,} values")
    if found[3] is None and (last - first) % 1:
        raise ValueError(f"{item} needs a step, as in {item}:0.1")
    step = step.copy_sign(last - first)
    return [f"{first + n * step:f}" for n in range(int((last - first) / step) + 1)]


def _natural(name: str) -> list[str]:
    """2 comes before 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name.lower())]
