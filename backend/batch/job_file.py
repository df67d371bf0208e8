"""Reads a job file, CSV or JSON Lines, as rows of named cells."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import text
from .inputs import Inputs, is_name_column, plain

MAX_JOBS = 100_000
_ONE_COLUMN = "\x1f"  # a delimiter that no text has, so that a lone prompt may have commas
_DELIMITERS = (_ONE_COLUMN, ",", ";", "\t", "|")
_LINES_TO_HEADER = 20


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]  # without the empty ones
    problem: str | None = None


class JobFile:
    """It is read at once, and understood when ComfyUI has said what the inputs are."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        remedy = "Save it as CSV UTF-8, or name its encoding, as in --encoding cp1252"
        self._path, self._content = path, text.read(path, remedy, encoding)

    def rows(self, inputs: Inputs) -> list[Row]:
        name, suffix, content = self._path.name, self._path.suffix.lower(), self._content
        looks_like_json = suffix not in (".csv", ".tsv") and re.match(r"\s*[{[]", content)
        is_json = looks_like_json or suffix in (".json", ".jsonl", ".ndjson")
        try:
            found = _json_rows(content) if is_json else _csv_rows(content, inputs)
            rows = list(itertools.islice(found, MAX_JOBS + 1))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if not rows:
            raise ValueError(f"{name} has no jobs")
        if len(rows) > MAX_JOBS:
            raise ValueError(f"{name} has more than {MAX_JOBS:,} jobs. Split it")
        return rows


def _is_note(column: str) -> bool:
    return column.lstrip().startswith("#")


def _json_rows(content: str) -> Iterator[Row]:
    if re.match(r"\s*\[", content):
        yield from itertools.starmap(_json_row, enumerate(text.parse_json(content, "it"), 1))
        return
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            try:
                yield _json_row(number, text.parse_json(line.lstrip("\ufeff"), "the line"))
            except ValueError as error:
                yield Row(number, {}, str(error))


def _json_row(line: int, record: Any) -> Row:
    if not isinstance(record, dict):
        return Row(line, {}, 'a job is an object, such as {"seed": 1}')
    return Row(line, {k: v for k, v in record.items() if v is not None and not _is_note(k)})


def _find_header(lines: list[str], inputs: Inputs) -> tuple[int, str]:
    """The line and delimiter that give the most columns. Titles and `sep=;` may come before it."""
    filled = (number for number, line in enumerate(lines) if line.strip(" \n,;\t|"))

    def fit(candidate: tuple[int, str]) -> tuple[int, int, int]:
        cells = _cells(lines[candidate[0]], candidate[1])
        known = sum(is_name_column(cell) or bool(inputs.called(cell)) for cell in cells)
        return known, -candidate[0], len(cells)

    candidates = itertools.product(itertools.islice(filled, _LINES_TO_HEADER), _DELIMITERS)
    return max(candidates, key=fit, default=(0, ","))


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _csv_rows(content: str, inputs: Inputs) -> Iterator[Row]:
    lines = io.StringIO(content).readlines()
    start, delimiter = _find_header(lines, inputs)
    header = _cells(lines[start], delimiter) if lines else []
    inputs.find_columns(name for name in header if name and not _is_note(name))  # or refuse it all
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    line, names = start + 2, list(map(plain, header))
    try:
        for raw in reader:
            cells = [cell.lstrip("\ufeff").strip() for cell in raw]
            if any(cells) and list(map(plain, cells)) != names:  # joined files repeat the header
                yield _csv_row(line, header, cells)
            line = start + 2 + reader.line_num
    except csv.Error as error:  # after a stray quote, no later row can be trusted
        advice = 'Put a cell that has quotes in quotes, and double them: "a ""b"" c"'
        raise ValueError(f"line {line} cannot be read ({error}). {advice}") from None


def _csv_row(line: int, header: list[str], cells: list[str]) -> Row:
    named = {}
    for position, (name, cell) in enumerate(itertools.zip_longest(header, cells), 1):
        if cell and not name:
            advice = "Name the column, or put text that has the delimiter in quotes"
            return Row(line, {}, f"cell {position}, {cell!r:.40}, is under no heading. {advice}")
        if cell and not _is_note(name):
            named[name] = cell
    return Row(line, named)
