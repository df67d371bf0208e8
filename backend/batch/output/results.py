"""The output folder: each job's files, and the results file from which a run resumes."""

import json
import os
import re
import sys
import time
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ...store.store import DRAFT_NAME, replacing, write
from ..client import Result
from ..graph.workflow import Workflow
from ..jobs import Job
from ..used_files import UsedFiles
from . import first_keys
from .views import Batch, Views

_FORMAT = 2  # a line that names none has format 1
_LABEL_LETTERS = 48  # at four bytes a letter, a name stays under 255
_VIEWS_EVERY = 20.0  # seconds, or as many more as keep their cost under a hundredth
_ENCODER = json.JSONEncoder(ensure_ascii=False)
# Some readers end a line at these, and half a surrogate pair has no UTF-8.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


class Results:
    """A job's files are in place before its line is written, so a line is never a promise."""

    def __init__(
        self, folder: Path, say: Callable[[str], None] = print, *, read_only: bool = False
    ) -> None:
        self.folder, self.path, self._say = folder, folder / "results.jsonl", cache(say)
        self._stamps_path = folder / ".stamps.json"
        self._batch: Batch | None = None
        with ExitStack() as stack:
            if not read_only:
                folder.mkdir(parents=True, exist_ok=True)
                _lock(folder, stack)
            self._records = _read(self.path)
            self._lock = stack.pop_all()
        self._is_in_order = True

    def stamps(self) -> dict[str, str]:
        """Of the models and pictures that the last run used."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._stamps_path.read_bytes()))
        return {}

    def to_do(self, jobs: Sequence[Job], workflow: Workflow, files: UsedFiles) -> list[Job]:
        """What is done stays on record, even if no job asks for it."""
        done = {key: record for key, record in self._records.items() if record["status"] == "done"}
        self._records, left = done, []
        if old := [record for record in done.values() if "format" not in record]:
            new = [job for job in jobs if job.key not in done and not job.problem]
            for job, match in first_keys.matches(old, new, workflow, files):
                done[job.key] = done.pop(match["key"]) | {"key": job.key, "format": _FORMAT}
        for job in jobs:
            if (record := done.get(job.key)) and all(map(self._is_whole, record["files"])):
                record.pop("carried", None)
                picks = record.get("inputs", {}) if workflow.with_wildcards else {}
                record |= job.describe() | {"line": job.line}
                record["inputs"] |= picks
            else:
                done.pop(job.key, None)
                left.append(job)
        return left

    def begin(self, batch: Batch, stamps: Mapping[str, str]) -> None:
        for leftover in self.folder.glob("*.tmp"):
            if DRAFT_NAME.fullmatch(leftover.name):
                leftover.unlink()
        self._rewrite()  # which also drops the half line of a killed run
        if stamps:
            write(self._stamps_path, json.dumps(stamps, indent=0).encode())
        self._batch, self._views_due = batch, time.monotonic() + _VIEWS_EVERY

    def _is_whole(self, file: dict[str, Any]) -> bool:
        try:
            return bool(os.stat(os.path.join(self.folder, file["name"])).st_size)
        except (OSError, ValueError):
            return False

    def record(self, job: Job, result: Result, worker: str | None) -> None:
        stem = "_".join(filter(None, (f"{job.number:05}", _slug(job.label), job.key[:8])))
        files = []
        for position, file in enumerate(result.files, 1):
            count = f"_{position}" if len(result.files) > 1 else ""
            name = f"{stem}{count}{_suffix(file.name)}"
            write(self.folder / name, file.data)
            files.append({"name": name, "node": file.node})
        record = job.describe() | {
            "status": "failed" if result.error else "done", "error": result.error,
            "files": files, "outputs": result.outputs, "seconds": result.seconds,
            "worker": worker, "line": job.line, "key": job.key, "format": _FORMAT,
        }  # fmt: skip
        with self.path.open("ab") as lines:
            lines.write(_line(record))
        self._records[job.key], self._is_in_order = record, False

    def refresh_views(self) -> None:
        """Now and then, so that a long run can be watched."""
        if (started := time.monotonic()) > self._views_due:
            self._write_views()
            self._views_due = started + max(_VIEWS_EVERY, 100 * (time.monotonic() - started))

    def close(self) -> None:
        with self._lock:
            with suppress(OSError):  # it is complete as it is
                if not self._is_in_order:
                    self._rewrite()
            self._write_views()

    def _write_views(self) -> None:
        for complaint in (
            Views(self.folder, self._batch, self._records).write() if self._batch else ()
        ):
            self._say(complaint)

    def _rewrite(self) -> None:
        with replacing(self.path) as file:
            file.writelines(map(_line, sorted(self._records.values(), key=lambda it: it["job"])))


def _line(record: dict[str, Any]) -> bytes:
    text = _ENCODER.encode(record)
    if not text.isascii():
        text = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return f"{text}\n".encode()


def _read(path: Path) -> dict[str, dict[str, Any]]:
    records = {}
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            # Each line has the same field names, which need not be in memory once for each.
            record = {sys.intern(name): value for name, value in json.loads(line).items()}
            names = [record["key"], record["status"], *(file["name"] for file in record["files"])]
            if not isinstance(record["job"], int) or set(map(type, names)) != {str}:
                raise ValueError
            records[record["key"]] = record
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            cut_off = not line.endswith(b"\n") and line.startswith(b'{"job": '[: len(line)])
            if line.strip(b" \r\n\0") and not cut_off:
                advice = "Remove that line, or choose another --output"
                raise ValueError(f"line {number} of {path} is not a result. {advice}") from None
    return records


def _lock(folder: Path, stack: ExitStack) -> None:
    """The system lets go of it however this process ends."""
    import filelock  # not at the top, since `doctor` must run on a Python that has nothing

    try:
        stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {folder}") from None
    except (OSError, NotImplementedError):  # a network drive without locks
        pass


def _slug(label: str) -> str:
    """Letters and digits of any script, as far as this system's file names can have them."""
    text = unicodedata.normalize("NFC", label[:1000])
    text = text.encode(sys.getfilesystemencoding(), "replace").decode(sys.getfilesystemencoding())
    words = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text).split()
    return "_".join(words)[:_LABEL_LETTERS].rstrip("_")


def _suffix(name: str) -> str:
    suffix = os.path.splitext(name)[1]
    return suffix if re.fullmatch(r"\.[A-Za-z0-9]{1,12}", suffix) else ".bin"
