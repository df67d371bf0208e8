"""The output folder: each job's files, and the results file from which a run resumes."""

import json
import os
import re
import sys
import unicodedata
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ..store.store import DRAFT_NAME, write
from .client import Result
from .jobs import Job

_LABEL_LETTERS = 48  # at four bytes a letter, a name stays under 255


class Results:
    """A job's files are in place before its line is written, so a line is never a promise."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "results.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            _lock(folder, stack)
            self._records = _read(self.path)
            self._lock = stack.pop_all()
        for leftover in folder.glob("*.tmp"):
            if DRAFT_NAME.fullmatch(leftover.name):
                leftover.unlink()

    def resume(self, jobs: Sequence[Job]) -> list[Job]:
        """Those that are still to do. What is done stays on record, even if no job asks for it."""
        done = {key: record for key, record in self._records.items() if record["status"] == "done"}
        self._records = done
        for job in jobs:
            if job.key in done and all(map(self._is_whole, done[job.key]["files"])):
                done[job.key] |= {"job": job.number, "line": job.line}
            else:
                done.pop(job.key, None)
        self._rewrite()  # which also drops the half line of a killed run
        return [job for job in jobs if job.key not in done]

    def _is_whole(self, file: dict[str, Any]) -> bool:
        try:
            return bool((self.folder / file["name"]).stat().st_size)
        except OSError:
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
            "worker": worker, "line": job.line, "key": job.key,
        }  # fmt: skip
        with self.path.open("ab") as lines:
            lines.write(_line(record))
        self._records[job.key] = record

    def close(self) -> None:
        with self._lock, suppress(OSError):  # it is complete as it is, only not in order
            if self._records:
                self._rewrite()

    def _rewrite(self) -> None:
        records = sorted(self._records.values(), key=lambda record: record["job"])
        write(self.path, b"".join(map(_line, records)))


def _line(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    # Some readers end a line at these, and half a surrogate pair has no UTF-8.
    text = re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text)
    return f"{text}\n".encode()


def _read(path: Path) -> dict[str, dict[str, Any]]:
    records = {}
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
            names = [record["key"], record["status"], *(file["name"] for file in record["files"])]
            if not isinstance(record["job"], int) or set(map(type, names)) != {str}:
                raise ValueError
            records[record["key"]] = record
        except (ValueError, LookupError, TypeError, RecursionError):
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
