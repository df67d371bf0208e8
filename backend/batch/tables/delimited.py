"""Splits text into rows of cells, as CSV does."""

import csv
import io
import re
from collections.abc import Iterator

from ..text import MAX_BYTES

ONE_COLUMN = "\x1f"  # a delimiter that no text has, so that a lone prompt may have commas
_QUOTED = r'"(?:[^"]|"")*"'


class Delimited:
    delimiters = (ONE_COLUMN, ",", ";", "\t", "|")

    def __init__(self, content: str) -> None:
        csv.field_size_limit(MAX_BYTES)
        self.lines = io.StringIO(content).readlines()

    def cells(self, at: int, delimiter: str) -> list[str]:
        """Of one line alone."""
        try:
            (cells,) = csv.reader([self.lines[at]], delimiter=delimiter, skipinitialspace=True)
        except csv.Error:
            return []
        return _trimmed(cells)

    def rows(self, start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Each with the position of its first line."""
        while start < len(self.lines):
            rest = map(self.lines.__getitem__, range(start, len(self.lines)))
            reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
            first = start
            try:
                for cells in reader:
                    yield start, _trimmed(cells)
                    start = first + reader.line_num
            except csv.Error:
                yield start, self._with_phrases(start, delimiter)
                start += 1

    def _with_phrases(self, at: int, delimiter: str) -> list[str]:
        """A line in which a cell begins with a quoted phrase, and goes on after it."""
        mark, line, cells = re.escape(delimiter), self.lines[at].rstrip("\n"), []
        cell = re.compile(rf' *(?:({_QUOTED}) *|("[^"]*"[^{mark}]*|(?! *")[^{mark}]*))(?:{mark}|$)')
        position = 0
        while position < len(line):
            if not (found := cell.match(line, position)):  # no later row could be trusted
                advice = 'Put a cell that has quotes in quotes, and double them: "a ""b"" c"'
                raise ValueError(f"line {at + 1} has a quote that is not closed. {advice}")
            cells.append(found[1][1:-1].replace('""', '"') if found[1] else found[2])
            position = found.end()
        return _trimmed(cells)


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in cells]
