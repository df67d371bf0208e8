"""Splits a job file, CSV or JSON Lines, into rows of named cells."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import text
from .inputs import plain

_ONE_COLUMN = "\x1f"  # a delimiter that no text has, so that a lone prompt may have commas
_DELIMITERS = (_ONE_COLUMN, ",", ";", "\t", "|")
_LINES_TO_HEADER = 20


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]  # without the empty ones
    problem: str | None = None


class Table(NamedTuple):
    columns: list[str]  # none for JSON, where each row has its own
    rows: Iterator[Row]


def is_note(column: str) -> bool:
    return column.lstrip().startswith("#")


def split(content: str, suffix: str, is_column: Callable[[str], bool]) -> Table:
    looks_like_json = suffix not in (".csv", ".tsv") and re.match(r"\s*[{[]", content)
    if looks_like_json or suffix in (".json", ".jsonl", ".ndjson"):
        return Table([], _json_rows(content))
    lines = io.StringIO(content).readlines()
    start, delimiter = _find_header(lines, is_column)
    header = _cells(lines[start], delimiter) if lines else []
    rows = _csv_rows(lines[start + 1 :], start + 2, delimiter, header)
    return Table([name for name in header if name and not is_note(name)], rows)


def _json_rows(content: str) -> Iterator[Row]:
    if re.match(r"\s*\[", content):
        try:
            records = text.parse_json(content)
        except ValueError as error:
            raise ValueError(f"it {error}") from None
        yield from itertools.starmap(_json_row, enumerate(records, 1))
        return
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            try:
                yield _json_row(number, text.parse_json(line.lstrip("\ufeff")))
            except ValueError as error:
                yield Row(number, {}, f"the line {error}")


def _json_row(line: int, record: Any) -> Row:
    if not isinstance(record, dict):
        return Row(line, {}, 'a job is an object, such as {"seed": 1}')
    return Row(line, {k: v for k, v in record.items() if v is not None and not is_note(k)})


def _find_header(lines: list[str], is_column: Callable[[str], bool]) -> tuple[int, str]:
    """The line and delimiter that give the most columns. Titles and `sep=;` may come before it."""
    filled = (number for number, line in enumerate(lines) if line.strip(" \n,;\t|"))

    def fit(candidate: tuple[int, str]) -> tuple[int, int, int]:
        cells = _cells(lines[candidate[0]], candidate[1])
        return sum(map(is_column, cells)), -candidate[0], len(cells)

    candidates = itertools.product(itertools.islice(filled, _LINES_TO_HEADER), _DELIMITERS)
    return max(candidates, key=fit, default=(0, ","))


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _csv_rows(lines: list[str], first: int, delimiter: str, header: list[str]) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, names = first, list(map(plain, header))
    try:
        for raw in reader:
            cells = [cell.lstrip("\ufeff").strip() for cell in raw]
            if any(cells) and list(map(plain, cells)) != names:  # joined files repeat the header
                yield _csv_row(line, header, cells)
            line = first + reader.line_num
    except csv.Error as error:  # after a stray quote, no later row can be trusted
        advice = 'Put a cell that has quotes in quotes, and double them: "a ""b"" c"'
        raise ValueError(f"line {line} cannot be read ({error}). {advice}") from None


def _csv_row(line: int, header: list[str], cells: list[str]) -> Row:
    named = {}
    for position, (name, cell) in enumerate(itertools.zip_longest(header, cells), 1):
        if cell and not name:
            advice = "Name the column, or put text that has the delimiter in quotes"
            return Row(line, {}, f"cell {position}, {cell!r:.40}, is under no heading. {advice}")
        if cell and not is_note(name):
            named[name] = cell
    return Row(line, named)
