"""Writes the results for people: a table for spreadsheets, and a contact sheet for browsers."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...store.store import replacing
from ..jobs import Job
from ..tables.grid import Axis

Record = Mapping[str, Any]
_FIRST, _LAST = ("job", "name", "status", "files"), ("text", "error", "seconds", "line")
_PAGE = Path(__file__).with_name("contact_sheet.html")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")


class Batch(NamedTuple):
    title: str
    jobs: Sequence[Job]
    titles: Mapping[str, str]  # what the user calls each input
    axes: Sequence[Axis] = ()


class Views:
    """Both list the batch's jobs, and then what earlier batches left in the folder."""

    def __init__(self, folder: Path, batch: Batch, records: Mapping[str, Record]) -> None:
        self._folder, self._batch = folder, batch
        asked = {job.key for job in batch.jobs}
        earlier = [record for key, record in records.items() if key not in asked]
        own = dict.fromkeys(t.id for t in {t: None for job in batch.jobs for t in job.values})
        inputs = [*own, *(name for record in earlier for name in record.get("inputs", ()))]
        carried = [*(job.carried for job in batch.jobs), *(r.get("carried") for r in earlier)]
        self._carried = list({name: None for cells in carried for name in cells or ()})
        self._titles = {name: batch.titles.get(name, name) for name in inputs}
        self._columns = list(dict.fromkeys(self._titles.values()))
        own_records = (
            records.get(job.key) or job.describe() | {"line": job.line} for job in batch.jobs
        )
        self._rows = [self._row(record, record.get("status", "not run")) for record in own_records]
        self._rows += [self._row(record, "earlier") for record in earlier]

    def write(self) -> Iterator[str]:
        """Yields a sentence for each that it cannot write."""
        for name, start, write in (
            ("results.csv", codecs.BOM_UTF8 + ",".join(_FIRST).encode(), self._write_table),
            ("index.html", _PAGE.read_bytes().partition(b"<head>")[0], self._write_page),
        ):
            path = self._folder / name
            try:
                if path.exists() and not _begins_with(path, start):
                    yield f"{path} is not Warmstart's, or was edited, so it is left as it is."
                    continue
                with replacing(path) as file:
                    write(file)
            except OSError as error:  # on Windows, while a spreadsheet has it open
                yield f"{path} cannot be written ({error.strerror})."

    def _row(self, record: Record, status: str) -> list[Any]:
        inputs, carried = record.get("inputs") or {}, record.get("carried") or {}
        values = {self._titles.get(name): value for name, value in reversed(inputs.items())}
        cells = [*map(carried.get, self._carried), *map(values.get, self._columns)]
        return [
            record["job"], record.get("name"), status,
            " ".join([file["name"] for file in record.get("files", ())]),
            *(str(it) if type(it) is int and it > 2**53 else it for it in cells),  # for JavaScript
            "\n".join(_texts(record["outputs"])) if record.get("outputs") else None,
            record.get("error"), record.get("seconds"), record.get("line"),
        ]  # fmt: skip

    def _header(self) -> list[str]:
        return [*_FIRST, *self._carried, *self._columns, *_LAST]

    def _write_table(self, file: BinaryIO) -> None:
        # Excel needs the byte order mark to read UTF-8.
        with io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="") as text:
            # A spreadsheet would run text that begins like a formula.
            csv.writer(text).writerows(
                [f"'{it}" if type(it) is str and _FORMULA.match(it) else it for it in row]
                for row in (self._header(), *self._rows)
            )

    def _write_page(self, file: BinaryIO) -> None:
        before, _, after = _PAGE.read_bytes().partition(b"{/* data */}")
        about = {"title": self._batch.title, "header": self._header(), "axes": self._batch.axes}
        file.write(before + _script(about)[:-1] + b', "rows": [\n')
        for start in range(0, len(self._rows), 1000):
            file.write(_script(self._rows[start : start + 1000])[1:-1] + b",\n")
        file.write(b"]}" + after)


def _begins_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


def _texts(outputs: Any) -> Iterable[str]:
    """What nodes such as Preview as Text showed."""
    return (str(text) for shown in outputs.values() for text in shown.get("text") or ())


def _script(data: Any) -> bytes:
    """Without `<`, no text can end the script that it stands in."""
    return json.dumps(data).replace("<", "\\u003c").encode()
