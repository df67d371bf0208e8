"""Moves entries between stores as one zip file, whose index lists each file's checksum."""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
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
    is_whole_kernel_file,
    replacing,
    write,
)

FORMAT = 1
MAX_BYTES, MAX_FILES = 2 * 2**30 - 2**24, 10_000  # so that it never needs zip64
MAX_CODE_BYTES = 256 * 2**20
_INDEX = "warmstart-bundle.json"
# Only names that a store would give its own files are ever read, and so written.
_MEMBER = re.compile(
    rf"v1/(?:regions/{ENTRY_NAME.pattern}\.(?:json|bin)|choices/{CHOICE_NAME.pattern}\.json"
    rf"|kernels/{KERNEL_NAME.pattern})"
)


class BadBundle(ValueError):
    """Nothing was imported."""


def export(store: Store, target: Path, ids: Collection[str]) -> None:
    with replacing(target) as file:
        pack(store, file, ids)


def import_trusted(store: Store, source: Path, limit: int) -> list[str]:
    with source.open("rb") as file:
        return unpack(store, file, limit)


def pack(store: Store, file: BinaryIO, ids: Collection[str]) -> None:
    """The entries, which must be whole, all tuning choices, and our kernels' binaries, redacted."""
    checksums, total = dict[str, str](), 0
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, data in _redacted_files(store, ids):
            if (name := path.relative_to(store.root).as_posix()) in checksums:
                continue  # the store has both an original and its redacted copy
            total += len(data)
            if total > MAX_BYTES or len(checksums) + 2 > MAX_FILES:
                raise ValueError("that is too much for one bundle. Name fewer entries")
            archive.writestr(name, data)
            checksums[name] = digest(data)
        archive.writestr(_INDEX, json.dumps({"format": FORMAT, "files": checksums}, indent=1))


def _redacted_files(store: Store, ids: Collection[str]) -> Iterator[tuple[Path, bytes]]:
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


def unpack(store: Store, file: BinaryIO, limit: int) -> list[str]:
    """Checks everything before it writes anything, and returns the entries' ids.

    Checksums show that a bundle is whole, not that its code is harmless.
    """
    try:
        files = _checked_files(file, limit)
        ids = sorted({Path(name).stem for name in files if "/regions/" in name})
        entries = [_take_entry(files, name) for name in ids]
    except BadBundle:
        raise
    except Damaged as error:
        raise BadBundle(f"an entry is damaged: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise BadBundle(f"it is cut off, damaged or no bundle ({error}). Copy it again") from None
    for entry in entries:
        store.put(*entry)
    for name in sorted(files, reverse=True):
        # A choice that the store already has stays, since it fixes this machine's pictures' bits.
        if "/kernels/" in name or not (store.root / name).exists():
            write(store.root / name, files[name])
    prune.evict(store, limit, spare=[*ids, *(Path(name).name for name in files)])
    return ids


def _checked_files(file: BinaryIO, limit: int) -> dict[str, bytes]:
    if (size := file.seek(0, os.SEEK_END)) > MAX_BYTES:
        raise BadBundle(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    archive = zipfile.ZipFile(file)
    checksums = _read_index(archive)
    total = sum(archive.getinfo(name).file_size for name in checksums)
    if total > MAX_BYTES:
        raise BadBundle(f"it unpacks to {total:,} bytes, and the limit is {MAX_BYTES:,}")
    if total > limit:
        raise BadBundle(f"it unpacks to {total:,} bytes. Raise WARMSTART_CACHE_LIMIT to fit it")
    files = {name: _read_member(archive, name) for name in checksums}
    for name, data in files.items():
        if digest(data) != checksums[name]:
            raise BadBundle(f"{name} does not match its checksum")
        if "/kernels/" in name and not is_whole_kernel_file(Path(name).name, data):
            raise BadBundle(f"{name} does not match the checksum in its name")
    return files


def _read_index(archive: zipfile.ZipFile) -> dict[str, str]:
    if len(names := set(archive.namelist())) > MAX_FILES:
        raise BadBundle(f"it has more than {MAX_FILES:,} files")
    if _INDEX not in names:
        raise BadBundle(f"it is a zip file, but not a bundle: it has no {_INDEX}")
    index = json.loads(_read_member(archive, _INDEX))
    version = index.get("format") if isinstance(index, dict) else None
    if version != FORMAT:
        raise BadBundle(f"it has format {version!r:.20}, and this Warmstart reads {FORMAT}")
    files, kernels = index.get("files"), index.get("kernels", {})  # 0.1.0 lists kernels apart
    if not isinstance(files, dict) or not isinstance(kernels, dict):
        raise BadBundle("its index lists no files")
    for name in (checksums := files | kernels):
        if not _MEMBER.fullmatch(name):
            raise BadBundle(f"it lists {name!r:.80}, which does not belong in a store")
        if name not in names:
            raise BadBundle(f"it lacks {name}")
    return checksums


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    member = archive.getinfo(name)
    most = MAX_CHOICE_BYTES if "/choices/" in name else manifest.MAX_BYTES
    if name.endswith(".bin") or "/kernels/" in name:
        most = MAX_CODE_BYTES
    if member.file_size > most:
        raise BadBundle(f"{name} has {member.file_size:,} bytes, and the limit is {most:,}")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadBundle(f"{name} is compressed in a way that bundles do not use")
    with archive.open(member) as file:
        return file.read(member.file_size)  # a plain `read()` would trust the stream


def _take_entry(files: dict[str, bytes], name: str) -> tuple[str, bytes, bytes]:
    try:
        raw, code = files.pop(f"v1/regions/{name}.json"), files.pop(f"v1/regions/{name}.bin")
    except KeyError as error:
        raise BadBundle(f"it lacks {error.args[0]}") from None
    if manifest.parse(name, raw)["code_sha256"] != digest(code):
        raise Damaged("its code is not the code that its manifest describes")
    return name, raw, code
