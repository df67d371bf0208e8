"""Moves entries between stores as one zip file. docs/reference.md describes the format."""

import json
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..base.checksum import digest
from ..base.errors import Damaged
from . import manifest, prune, redaction
from .store import (
    CHOICE_NAME,
    ENTRY_NAME,
    KERNEL_NAME,
    MAX_CHOICE_BYTES,
    Store,
    draft_for,
    is_whole_kernel_file,
    write,
)

FORMAT = 1
MAX_BYTES, MAX_FILES = 2 * 2**30 - 2**24, 10_000  # so that it never needs zip64
MAX_CODE_BYTES = 256 * 2**20
_INDEX = "warmstart-bundle.json"
_MEMBER = re.compile(
    rf"v1/(?:regions/{ENTRY_NAME.pattern}\.(?:json|bin)|choices/{CHOICE_NAME.pattern}\.json"
    rf"|kernels/{KERNEL_NAME.pattern})"
)
_END = struct.Struct("<4s4H2LH")  # a zip file's last record


class BadBundle(ValueError):
    """Nothing was imported."""


def export(store: Store, target: Path, ids: Collection[str]) -> None:
    """The entries, which must be whole, all tuning choices, and our kernels' binaries, redacted."""
    draft, total = draft_for(target), 0
    checksums: dict[str, str] = {}
    try:
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            for path, data in _contents(store, ids):
                if (name := path.relative_to(store.root).as_posix()) in checksums:
                    continue  # the store has both an original and its redacted copy
                total += len(data)
                if total > MAX_BYTES or len(checksums) + 2 > MAX_FILES:
                    raise ValueError("that is too much for one bundle. Name fewer entries")
                archive.writestr(name, data)
                checksums[name] = digest(data)
            # Listed apart, so that a release that does not know them takes the rest.
            kernels = {name: checksums.pop(name) for name in list(checksums) if "/kernels/" in name}
            index = {"format": FORMAT, "files": checksums, "kernels": kernels}
            archive.writestr(_INDEX, json.dumps(index, indent=1))
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _contents(store: Store, ids: Collection[str]) -> Iterator[tuple[Path, bytes]]:
    for stored in ids:
        entry = store.entry(stored)
        name, raw, code = redaction.entry(stored, entry.path.read_bytes(), entry.read_code())
        yield store.regions / f"{name}.json", raw
        yield store.regions / f"{name}.bin", code
    for path, _ in store.choice_records():
        yield path, path.read_bytes()
    for path in sorted(store.kernel_folder.glob("*-*")):
        with suppress(FileNotFoundError):  # another process may be pruning
            whole = path.is_file() and is_whole_kernel_file(path.name, data := path.read_bytes())
            if whole and (copy := redaction.kernel_file(path.name, data)):
                yield store.kernel_folder / copy[0], copy[1]


def import_trusted(store: Store, source: Path, limit: int) -> list[str]:
    """Returns the entries' ids. Checksums show that it is whole, not that its code is harmless."""
    with source.open("rb") as file:
        with _reading():
            reader = _Reader(file, limit)
            for name in reader.entries:
                reader.entry(name)
            extras = [name for name in reader.checksums if "/regions/" not in name]
            for name in extras:
                reader.read(name)
        for name in reader.entries:
            with _reading():
                raw, code = reader.entry(name)
            store.put(name, raw, code)
        for name in sorted(extras, reverse=True):  # kernels before the notes that they are built
            with _reading():
                data = reader.read(name)
            # This machine's own choice fixes its pictures' bits.
            if "/kernels/" in name or not (store.root / name).exists():
                write(store.root / name, data)
    prune.evict(store, limit, spare=[*reader.entries, *(Path(name).name for name in extras)])
    return reader.entries


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except BadBundle:
        raise
    except Damaged as error:
        raise BadBundle(f"an entry is damaged: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise BadBundle(f"it is damaged ({error}). Copy it again") from None


class _Reader:
    """Only names that a store would give its own files are ever read, and so written."""

    def __init__(self, file: BinaryIO, limit: int) -> None:
        _check_size(file)
        self._archive = zipfile.ZipFile(file)
        self._members = {member.filename: member for member in self._archive.infolist()}
        self.checksums = self._index()
        total = sum(self._members[name].file_size for name in self.checksums)
        if total > MAX_BYTES:
            raise BadBundle(f"it unpacks to {total:,} bytes, and the limit is {MAX_BYTES:,}")
        if total > limit:
            raise BadBundle(f"it unpacks to {total:,} bytes. Raise WARMSTART_CACHE_LIMIT to fit it")
        regions = (name for name in self.checksums if "/regions/" in name)
        self.entries = sorted({Path(name).stem for name in regions})

    def _index(self) -> dict[str, str]:
        if _INDEX not in self._members:
            raise BadBundle(f"it is a zip file, but not a bundle: it has no {_INDEX}")
        index = json.loads(self._unpack(_INDEX))
        version = index.get("format") if isinstance(index, dict) else None
        if version != FORMAT:
            raise BadBundle(f"it has format {version!r:.20}, and this Warmstart reads {FORMAT}")
        files, kernels = index.get("files"), index.get("kernels", {})
        if not isinstance(files, dict) or not isinstance(kernels, dict):
            raise BadBundle("its index lists no files")
        files |= kernels
        for name in files:
            if not _MEMBER.fullmatch(name):
                raise BadBundle(f"it lists {name!r:.80}, which does not belong in a store")
            if name not in self._members:
                raise BadBundle(f"it lacks {name}")
        return files

    def entry(self, name: str) -> tuple[bytes, bytes]:
        raw, code = (self.read(f"v1/regions/{name}.{suffix}") for suffix in ("json", "bin"))
        if manifest.parse(name, raw)["code_sha256"] != digest(code):
            raise Damaged("its code is not the code that its manifest describes")
        return raw, code

    def read(self, name: str) -> bytes:
        if name not in self.checksums:
            raise BadBundle(f"it lacks {name}")
        if digest(data := self._unpack(name)) != self.checksums[name]:
            raise BadBundle(f"{name} does not match its checksum")
        if "/kernels/" in name and not is_whole_kernel_file(Path(name).name, data):
            raise BadBundle(f"{name} does not match the checksum in its name")
        return data

    def _unpack(self, name: str) -> bytes:
        member = self._members[name]
        most = (
            MAX_CODE_BYTES if name.endswith(".bin") or "/kernels/" in name else manifest.MAX_BYTES
        )
        most = MAX_CHOICE_BYTES if "/choices/" in name else most
        if member.file_size > most:
            raise BadBundle(f"{name} has {member.file_size:,} bytes, and the limit is {most:,}")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadBundle(f"{name} is compressed in a way that bundles do not use")
        with self._archive.open(member) as file:
            return file.read(member.file_size)  # a plain `read()` would trust the stream


def _check_size(file: BinaryIO) -> None:
    """Before `zipfile` reads a directory of any length."""
    size = file.seek(0, os.SEEK_END)
    if size > MAX_BYTES:
        raise BadBundle(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    file.seek(max(size - 2**16 - 2 * _END.size, 0))
    tail = file.read()
    at = tail.rfind(b"PK\x05\x06")
    if at < 0 or len(tail) - at < _END.size:
        raise BadBundle("it is cut off, or is not a bundle")
    *_, count, directory_bytes, _, _ = _END.unpack_from(tail, at)
    zip64 = tail[max(at - 20, 0) : at].startswith(b"PK\x06\x07")
    if zip64 or count > MAX_FILES or directory_bytes > 256 * MAX_FILES:
        raise BadBundle(f"it has more than {MAX_FILES:,} files")
