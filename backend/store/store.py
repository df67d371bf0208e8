"""Keeps compiled regions, tuning choices and our kernels' binaries on disk.

    v1/regions/<key>-<checksum>.json    a manifest
    v1/regions/<key>-<checksum>.bin     its code
    v1/choices/<question>.json          a measured choice
    v1/kernels/<name>-<checksum>.*      what Triton built for our own kernels

An entry is code, and loading it runs it. So no node input or route takes a path into a store.
"""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ..base.checksum import digest
from ..base.errors import Damaged, Unsupported
from . import manifest as manifests
from .manifest import FORMAT, NAME_DIGITS

# Files of any other name are somebody else's, and are left alone.
ENTRY_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")
CHOICE_NAME = re.compile(r"[0-9a-f]{16}")
KERNEL_NAME = re.compile(rf"{ENTRY_NAME.pattern}\.[a-z0-9]{{1,12}}")
DRAFT_NAME = re.compile(r"[0-9a-f]{12}\.tmp")
MAX_CHOICE_BYTES = 2**16


@dataclass(frozen=True)
class Entry:
    path: Path  # of the manifest
    manifest: dict[str, Any]

    def read_code(self) -> bytes:
        """Raises `Damaged` if the code is wrong, and `Unsupported` if it may yet be right."""
        try:
            code = self.path.with_suffix(".bin").read_bytes()
        except FileNotFoundError:
            raise Damaged("the stored code is missing") from None
        except OSError as error:
            raise Unsupported(f"the stored code cannot be read ({error.strerror})") from error
        if digest(code) != self.manifest["code_sha256"]:
            raise Damaged("the stored code is damaged")
        return code

    def note_use(self) -> None:
        _note_use(self.path.with_suffix(".bin"))

    def remove(self) -> None:
        remove_entry(self.path)


def _note_use(path: Path) -> None:
    """A file's modification time is its last use, which pruning goes by."""
    with suppress(OSError):
        os.utime(path)


def remove_entry(path: Path) -> None:
    """The manifest goes first, so that nobody finds half an entry."""
    for suffix in (".json", ".bin"):
        with suppress(OSError):
            path.with_suffix(suffix).unlink()


class Store:
    """A folder that any number of processes may share. Nothing is written before it is needed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / f"v{FORMAT}"
        self.regions, self.choices = self.folder / "regions", self.folder / "choices"
        self.kernel_folder = self.folder / "kernels"

    def entries(self, key: str) -> Iterator[Entry]:
        """The intact entries for one structure and signature, whatever they were built with."""
        try:
            paths = sorted(self.regions.glob(f"{key[:NAME_DIGITS]}-*.json"))
        except OSError:
            return
        for path in paths:
            with suppress(OSError, Damaged):
                if (entry := self.entry(path.stem)).manifest["key"] == key:
                    yield entry

    def entry(self, name: str) -> Entry:
        path = self.regions / f"{name}.json"
        return Entry(path, manifests.parse(name, _read_within(path, manifests.MAX_BYTES)))

    def save(self, key: str, manifest: dict[str, Any], code: bytes) -> Entry:
        manifest = {"format": FORMAT, "key": key, **manifest, "code_sha256": digest(code)}
        raw = manifests.serialise(manifest)
        return Entry(self.put(manifests.entry_name(key, raw), raw, code), manifest)

    def put(self, name: str, manifest: bytes, code: bytes) -> Path:
        path = self.regions / f"{name}.json"
        # The manifest comes last: an entry exists only once it is whole.
        write(path.with_suffix(".bin"), code)
        write(path, manifest)
        return path

    def choice(self, question: dict[str, str]) -> str | None:
        record = _read_choice(self._choice_path(question))
        return str(record["choice"]) if record and record["question"] == question else None

    def choice_records(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """All that are whole."""
        for path in sorted(self.choices.glob("*.json")):
            if CHOICE_NAME.fullmatch(path.stem) and (record := _read_choice(path)):
                yield path, record

    def save_choice(self, question: dict[str, str], choice: str, times: dict[str, float]) -> None:
        record = {"format": FORMAT, "question": question, "choice": choice, "microseconds": times}
        write(self._choice_path(question), json.dumps(record, indent=1).encode())

    def _choice_path(self, question: dict[str, str]) -> Path:
        name = digest(json.dumps(question, sort_keys=True))[:NAME_DIGITS]
        return self.choices / f"{name}.json"


def _read_choice(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, RecursionError):
        raw = _read_within(path, MAX_CHOICE_BYTES)
        record = json.loads(raw) if len(raw) <= MAX_CHOICE_BYTES else None
        if isinstance(record, dict) and {"question", "choice"} <= record.keys():
            return record
    return None


def _read_within(path: Path, limit: int) -> bytes:
    """Of a longer file it gives one byte more than `limit`."""
    with path.open("rb") as file:
        return file.read(min(os.fstat(file.fileno()).st_size, limit + 1))


def find_kernel_file(folder: Path, name: str) -> Path | None:
    """`name` may have any length. A damaged file is passed over, and built again."""
    with suppress(OSError):
        for path in sorted(folder.glob(f"{digest(name)[:NAME_DIGITS]}-*")):
            with suppress(OSError):
                if is_whole_kernel_file(path.name, path.read_bytes()):
                    _note_use(path)
                    return path
    return None


def save_kernel_file(folder: Path, name: str, data: bytes) -> Path:
    path = folder / (manifests.entry_name(digest(name), data) + os.path.splitext(name)[1])
    write(path, data)
    return path


def is_whole_kernel_file(name: str, data: bytes) -> bool:
    return bool(KERNEL_NAME.fullmatch(name)) and name.startswith(manifests.entry_name(name, data))


def write(path: Path, data: bytes) -> None:
    """All or nothing. A file that is already right is left, since it may be held open."""
    with suppress(OSError):
        if path.stat().st_size == len(data) and path.read_bytes() == data:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(data)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft that takes the place of `path` once it is whole."""
    draft = path.with_name(f"{uuid.uuid4().hex[:12]}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
