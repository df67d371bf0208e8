"""Tells a spreadsheet's rows of totals from its jobs."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..values import NUMBER

DOUBT = "it looks like a row of totals, so it was not run. Delete it, or reword it if it is a job"
_LABELS = {
    "total", "totals", "subtotal", "sub total", "sub-total", "grand total", "sum",
    "summe", "gesamt", "gesamtsumme", "gesamtergebnis", "zwischensumme", "total général", "somme",
    "sous-total", "totale", "totaal", "suma", "total general", "total geral", "razem", "итого",
    "всего", "合计", "总计", "小计", "合計", "總計", "小計", "총계", "합계",
}  # fmt: skip
_LONGEST_LABEL = 30
_REMARK = re.compile(r"\s*(:|\(.*\):?)$")

Rows = Sequence[tuple[int, list[str]]]  # each line's number and cells


def lines(rows: Rows) -> set[int]:
    """Those that have a label such as Total beside sums or at the end, or nothing but sums."""
    labelled = {line for line, cells in rows[1:] if any(map(_is_label, cells))}
    found = {rows[-1][0]} if rows and (rows[-1][0] in labelled or _is_bare_sums(rows)) else set()
    whole: dict[int, float] = defaultdict(float)  # by column
    part = whole.copy()  # since the last subtotal
    for line, cells in rows if labelled - found else ():
        if line in labelled and any(_sums(cells, whole) + _sums(cells, part)):
            found.add(line)
            part.clear()
        else:
            for at, number in enumerate(map(_number, cells)):
                whole[at] += number
                part[at] += number
    return found


def _is_label(cell: str) -> bool:
    if len(cell) > _LONGEST_LABEL or cell.isdigit():
        return False
    return (_REMARK.sub("", cell) if cell[-1:] in ":)" else cell).casefold() in _LABELS


def _number(cell: str) -> float:
    return float(cell.replace(",", ".")) if NUMBER.fullmatch(cell.lower()) else 0.0


def _sums(cells: list[str], totals: Mapping[int, float]) -> list[bool]:
    """For each cell that is not empty, whether it is its column's total."""
    pairs = ((_number(cell), totals[at]) for at, cell in enumerate(cells) if cell)
    return [total != 0 and math.isclose(number, total, rel_tol=1e-6) for number, total in pairs]


def _is_bare_sums(rows: Rows) -> bool:
    """Seeds 1, 2 and 3 are no sum, so the last row must also lack a text that all others have."""
    *above, last = (cells for _, cells in rows)
    texts = [at for at, it in enumerate(rows[0][1]) if it and not NUMBER.fullmatch(it)]
    lacking = (at for at in texts if not any(last[at : at + 1]))
    if len(above) < 2 or not any(all(any(row[at : at + 1]) for row in above) for at in lacking):
        return False
    totals = {at: sum(_number(row[at]) for row in above if row[at:]) for at in range(len(last))}
    return all(_sums(last, totals))
