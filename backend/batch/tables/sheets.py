"""Reads the sheets of an Excel workbook as rows of text."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..text import MAX_BYTES

SUFFIXES = (".xlsx", ".xlsm")
_MAX_CELLS = 5_000_000
_DIGITS = 15  # Excel keeps no more of a number


class Sheet:
    """It has the methods of `Delimited`."""

    delimiters = ("",)

    def __init__(self, name: str, rows: list[list[str]]) -> None:
        self.name, self._rows = name, rows
        self.lines = ["\t".join(row) for row in rows]

    def cells(self, at: int, delimiter: str) -> list[str]:
        return self._rows[at]

    def rows(self, start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        return enumerate(self._rows[start:], start)


def read(path: Path, name: str | None) -> list[Sheet]:
    """That one, or else all that are visible and not empty."""
    book = _load(path, results=False)
    if name is not None and name not in book.sheetnames:
        raise ValueError(f"{path.name} has no sheet {name!r}, but {', '.join(book.sheetnames)}")
    sheets, results = [], None
    for sheet in book.worksheets:
        if sheet.title == name or (name is None and sheet.sheet_state == "visible"):
            if sheet.max_row * sheet.max_column > _MAX_CELLS:
                raise ValueError(f"{path.name} has a sheet of more than {_MAX_CELLS:,} cells")
            cells = [list(row) for row in sheet.iter_rows()]
            for cell in (cell for row in cells for cell in row if cell.data_type == "f"):
                results = results or _load(path, results=True)
                cells[cell.row - 1][cell.column - 1] = _result(results[sheet.title], cell, path)
            rows = [list(map(_text, row)) for row in cells]
            for merged in sheet.merged_cells.ranges:  # it stands in each of its rows
                column = merged.min_col - 1
                for row in rows[merged.min_row : merged.max_row]:
                    row[column] = rows[merged.min_row - 1][column]
            sheets += [Sheet(sheet.title, rows)] * any(map(any, rows))
    return sheets


def _load(path: Path, *, results: bool) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise ValueError(f"{path.name} needs `pip install openpyxl`, or save it as CSV") from None
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions
        try:
            unpacked = sum(it.file_size for it in zipfile.ZipFile(file).infolist() if _is_xml(it))
            if unpacked <= MAX_BYTES:
                return openpyxl.load_workbook(file, data_only=results, keep_links=False)
        except Exception as error:
            raise ValueError(f"{path.name} cannot be read as a workbook ({error})") from None
    raise ValueError(f"{path.name} unpacks to more than the limit of {MAX_BYTES // 2**20} MiB")


def _is_xml(member: zipfile.ZipInfo) -> bool:
    return "/media/" not in member.filename


def _result(sheet: Any, formula: Any, path: Path) -> Any:
    cell = sheet[formula.coordinate]
    if cell.value is None and cell.data_type == "n":  # an empty text has another type
        raise ValueError(
            f"{path.name} has no result for the formula in {formula.coordinate}. Open it in a "
            "spreadsheet program, and save it"
        )
    return cell


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).replace("_x000D_", "").strip()
    rounded = f"{value:.{_DIGITS}g}"
    if isinstance(value, int) and str(value)[_DIGITS:].strip("0"):  # not from Excel, and so whole
        return str(value)
    return rounded.zfill(len(cell.number_format)) if not cell.number_format.strip("0") else rounded
