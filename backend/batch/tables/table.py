"""Finds the header of a table, and reads the rows under it. No line is left out silently."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..graph.inputs import plain
from ..values import NUMBER
from . import totals
from .columns import Columns, Row, is_note
from .delimited import Delimited
from .sheets import Sheet

Table = Delimited | Sheet
_LINES_TO_HEADER = 20
_BLANK = ' \n,;\t|"\ufeff'
_RULE = re.compile(r"[|+: ]*[-=]{3}[-=|+: ]*\n?")  # under the header of a table in Markdown


class Header(NamedTuple):
    at: int
    delimiter: str
    names: list[str]
    known: int  # how many of them name something
    unknown: int


def find_header(table: Table, columns: Columns) -> Header | None:
    """The first line that has nothing but names, or else the one that has the most."""
    filled = (at for at, line in enumerate(table.lines) if line.strip(_BLANK))
    found = [_header(table, at, columns) for at in itertools.islice(filled, _LINES_TO_HEADER)]
    if (best := max(found, key=lambda header: header.known, default=None)) is None:
        return None
    # Joined files may have fewer columns at first. A title may be a name too, but has no rows.
    for header, following in itertools.pairwise(found):
        if header is best or (header.known >= max(header.unknown, 1) and following is not best):
            return header
    return best


def _header(table: Table, at: int, columns: Columns) -> Header:
    def split(delimiter: str) -> Header:
        names = table.cells(at, delimiter)
        known = [columns.is_known(name[:200]) for name in names if name and not is_note(name)]
        return Header(at, delimiter, names, sum(known), known.count(False))

    return max(map(split, table.delimiters), key=lambda header: (header.known, len(header.names)))


def rows(table: Table, header: Header, columns: Columns) -> Iterator[Row]:
    """A later header starts another table, as when files were joined."""
    _account_for_title(table, header, columns)
    next_header: Header | None = header
    while (current := next_header) is not None:
        next_header, names = None, current.names
        named = tuple(name for name in names if name and not is_note(name))
        if not current.known and named:
            columns.inputs.find(named[0])
        columns.meaning(named)  # or refuse it all
        mentions = "|".join(
            re.escape(max(plain(name).split(), key=len)) for name in named if plain(name)
        )
        may_be_header = re.compile(mentions or "(?!)", re.IGNORECASE).search
        found = []
        for at, cells in table.rows(current.at + 1, current.delimiter):
            if may_be_header(line := table.lines[at]):
                next_header = _another_header(table, at, named, columns)
            if next_header:
                columns.say(f"Line {at + 1} is another header.")
                break
            if any(cells) and not (at == current.at + 1 and _RULE.fullmatch(line)):
                found.append((at + 1, cells))
        doubtful, is_plain = totals.lines(found), len(named) == len(names)
        found.reverse()  # so that each goes once it is a row
        while found:
            line_number, cells = found.pop()
            if line_number in doubtful:
                yield Row(line_number, {}, totals.DOUBT)
            elif is_plain and len(cells) == len(names) and all(cells):
                yield Row(line_number, dict(zip(names, cells, strict=True)))
            else:
                yield _row(line_number, names, cells)


def _another_header(table: Table, at: int, named: Sequence[str], columns: Columns) -> Header | None:
    if len(table.lines[at]) > 2000:
        return None
    header, before = _header(table, at, columns), set(map(plain, named))
    new = {plain(name) for name in header.names if name and not is_note(name)}
    is_all_names = all(name in before or columns.is_known(name) for name in new)
    is_mostly_names = header.known >= max(header.unknown + 1, 2)
    # Unlike a program that writes a table, a prompt has spaces after its commas.
    adds_columns = f"{header.delimiter} " not in table.lines[at] and new > before
    return header if new & before and (is_all_names or is_mostly_names or adds_columns) else None


def _account_for_title(table: Table, header: Header, columns: Columns) -> None:
    above = [
        at
        for at, line in enumerate(table.lines[: header.at])
        if line.strip(_BLANK) and not is_note(line) and not line.lower().startswith("sep=")
    ]
    for at in above:
        pairs = zip(header.names, cells := table.cells(at, header.delimiter), strict=False)
        fits = any(columns.is_numeric(name) and NUMBER.fullmatch(cell) for name, cell in pairs)
        if (fits and not cells[0].endswith(":")) or all(map(NUMBER.fullmatch, filter(None, cells))):
            raise ValueError(
                f"line {at + 1} looks like a job, but is above the header in line {header.at + 1}. "
                "Move the header up, or begin that line with #"
            )
    for at in above:
        shown = table.lines[at].strip(_BLANK)
        columns.say(f"Line {at + 1} is above the header, so it is no job: {shown!r:.60}")


def _row(line: int, names: list[str], cells: list[str]) -> Row:
    named = {}
    for position, (name, cell) in enumerate(itertools.zip_longest(names, cells), 1):
        if cell and not name:
            advice = "Name the column, or put text that has the delimiter in quotes"
            return Row(line, {}, f"cell {position}, {cell!r:.40}, is under no heading. {advice}")
        if cell and not is_note(name):
            named[name] = cell
    return Row(line, named)
