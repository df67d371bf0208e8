"""Reads a job file as rows of named cells: a table, a sheet, JSON, or a list of prompts."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import text
from ..graph.inputs import plain
from . import sheets, table
from .columns import Columns, Row, is_note
from .delimited import Delimited

MAX_JOBS = 100_000
REMEDY = "Save it as CSV UTF-8, or name its encoding, as in --encoding cp1252"
_LIKE_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')


class JobFile:
    """It is read at once, and understood when ComfyUI has said what the inputs are."""

    def __init__(self, path: Path, encoding: str | None = None, sheet: str | None = None) -> None:
        self.path, self._suffix = path, path.suffix.lower()
        if self._suffix in (".xls", ".ods", ".numbers"):
            raise ValueError(f"{path.name} cannot be read. Save it as .xlsx, or as CSV UTF-8")
        if self._suffix in sheets.SUFFIXES:
            self._content: str | list[sheets.Sheet] = sheets.read(path, sheet)
        elif sheet is not None:
            raise ValueError(f"--sheet is for a workbook, which {path.name} is not")
        else:
            self._content = text.read(path, REMEDY, encoding)

    def rows(self, columns: Columns) -> list[Row]:
        try:
            rows = list(itertools.islice(self._rows(columns), MAX_JOBS + 1))
        except ValueError as error:
            raise ValueError(f"{self.path.name}: {error}") from None
        if not rows:
            raise ValueError(f"{self.path.name} has no jobs")
        if len(rows) > MAX_JOBS:
            raise ValueError(f"{self.path.name} has more than {MAX_JOBS:,} jobs. Split it")
        return rows

    def _rows(self, columns: Columns) -> Iterator[Row]:
        if not isinstance(content := self._content, str):
            return _sheet_rows(content, columns)
        is_table = self._suffix in (".csv", ".tsv")
        is_json = self._suffix in (".json", ".jsonl", ".ndjson")
        if is_json or (not is_table and _LIKE_JSON.match(content)):
            return _json_rows(content)
        if (header := table.find_header(lines := Delimited(content), columns)) is None:
            return iter(())
        if is_table or _is_meant_as_header(lines, header, columns):
            return table.rows(lines, header, columns)
        columns.meaning(("prompt",))
        return (Row(number, {"prompt": line}) for number, line in text.lines(content))


def _is_meant_as_header(lines: Delimited, header: table.Header, columns: Columns) -> bool:
    """In a text file. A prompt may have a word such as `text` or `seed` among its commas."""
    at, first = next((at, line.strip()) for at, line in enumerate(lines.lines) if line.strip())
    is_sure = header.known > max(header.unknown, 1) or list(map(plain, header.names)) == ["prompt"]
    if is_sure or (header.at == at and header.known >= max(header.unknown, 1)):
        return True
    return "\t" in first or "'prompt'" in (columns.inputs.nearest(first, 0.85) or "")


def _sheet_rows(found: list[sheets.Sheet], columns: Columns) -> Iterator[Row]:
    headers = [(s, header) for s in found if (header := table.find_header(s, columns))]
    with_jobs = [(sheet, header) for sheet, header in headers if header.known] or headers[:1]
    if len(with_jobs) > 1:
        names = ", ".join(sheet.name for sheet, _ in with_jobs)
        raise ValueError(f"several sheets may have jobs. Pass one as --sheet: {names}")
    for sheet, header in with_jobs:
        for other in (other for other in found if other is not sheet):
            columns.say(f"The sheet {other.name!r} names no input, so it has no jobs.")
        yield from table.rows(sheet, header, columns)


def _json_rows(content: str) -> Iterator[Row]:
    content = re.sub(r"(?m)^[ \t]*(#|//).*", "", content)  # no line of JSON begins like that
    if re.match(r"\s*\[", content):
        yield from itertools.starmap(_json_row, enumerate(text.parse_json(content, "it"), 1))
        return
    for number, line in text.lines(content):
        try:
            yield _json_row(number, text.parse_json(line, "the line"))
        except ValueError as error:
            yield Row(number, {}, str(error))


def _json_row(line: int, record: Any) -> Row:
    if not isinstance(record, dict):
        return Row(line, {}, 'a job is an object, such as {"seed": 1}')
    return Row(line, {k: v for k, v in record.items() if v is not None and not is_note(k)})
