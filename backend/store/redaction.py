"""Takes what is private out of the copies that go into a bundle."""

import json
import os
import re
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

from ..base.checksum import digest
from . import manifest as manifests
from . import scratch

_HARMLESS_FIELDS = (
    "format", "key", "block", "family", "weights", "inputs", "fusions", "environment", "guards",
    "size_arguments", "mutated", "code_sha256",
)  # fmt: skip
# Paths are in JSON, in Python and in Triton's IR, each of which escapes in its own way.
_SEPARATOR, _ESCAPED_LETTER = rb"[\\/]{1,4}", rb"(?:\\{1,2}[ux]?[0-9A-Fa-f]{2,4}){1,4}"
_ANY_USER = rb"(?:[\\/](?:home|Users)[\\/]{1,4}|torchinductor_)[\w .~-]{1,64}(?=[\\/])"
# Torch adds a script that reproduces the compile, with the environment variables that it had.
_VARIABLE = rb"os\.environ\['\w{1,200}'\] = '[^'\n\0]{0,4000}'"
_KERNEL_FOLDER = re.compile(rb"# kernel path: ([^\n\0]{1,500}?)[\\/]\w\w[\\/]\w{1,99}\.py")
_LIBRARY_PATH = re.compile(rb"[^\0\n]{0,300}?\.(?:so|dll)\b")
# A search keeps other threads waiting, so it takes a window at a time. No match is as long.
_WINDOW, _OVERLAP = 2**18, 2**14
_CRC_BYTES, _LENGTH_BYTES = 4, 8


def entry(name: str, raw: bytes, code: bytes) -> tuple[str, bytes, bytes]:
    """An entry's name, manifest and code. The name has a checksum, so it follows the rest."""
    stored = manifests.parse(name, raw)
    code = _with_checksums(_masked(code, _private_spans(code)), code)
    fields = stored if stored.get("digests") is True else _without_values(stored)
    fields = _without_folders(fields) if _private_spans(raw) else fields
    if (fields := fields | {"code_sha256": digest(code)}) != stored:
        raw = manifests.serialise(fields)
    return manifests.entry_name(name, raw), raw, code


def kernel_file(name: str, data: bytes) -> tuple[str, bytes] | None:
    """None for a module that loads a library by its path here, and so serves only here."""
    (stem, suffix), spans = os.path.splitext(name), _private_spans(data)
    if suffix in (".so", ".pyd") and any(_LIBRARY_PATH.match(data, end) for _, end in spans):
        return None
    data = _masked(data, spans)
    return manifests.entry_name(stem, data) + suffix, data


def _masked(data: bytes, spans: list[tuple[int, int]]) -> bytes:
    """The length stays, and with it every offset in a binary or a pickle."""
    masked = bytearray(data)
    for start, end in spans:
        masked[start:end] = b"_" * (end - start)
    return bytes(masked)


def _private_spans(data: bytes) -> list[tuple[int, int]]:
    """Compilers note where their sources were."""
    folders = [os.path.expanduser("~"), tempfile.gettempdir(), scratch.inductor_folder()]
    folders += [sys.prefix, sys.base_prefix, str(Path(__file__).parents[2])]
    folders += [str(folder) for folder in sys.path if os.path.isabs(folder)]
    folders += [*map(os.path.realpath, folders)]
    # The process that compiled may have had other settings than this one.
    if (at := data.find(b"# kernel path: ")) >= 0 and (noted := _KERNEL_FOLDER.match(data, at)):
        folders.append(noted[1].decode(errors="replace"))
    # One such as /usr or /tmp tells nothing, and is short enough to turn up by chance.
    telling = {folder for folder in folders if len(re.findall(r"[^\\/]+", folder)) > 1}
    longest_first = map(_folder_pattern, sorted(telling, key=len, reverse=True))
    private = re.compile(b"|".join([_VARIABLE, *longest_first, _ANY_USER]))
    return [
        found.span()
        for start in range(0, len(data), _WINDOW)
        for found in private.finditer(data, start, start + _WINDOW + _OVERLAP)
    ]


def _folder_pattern(folder: str) -> bytes:
    def letter(char: str) -> bytes:
        plain = re.escape(char.encode(errors="replace"))
        return plain if char.isascii() else b"(?:%b|%b)" % (plain, _ESCAPED_LETTER)

    names = (b"".join(map(letter, name)) for name in re.split(r"[\\/]+", folder))
    return _SEPARATOR.join(names) + rb"(?!\w)"


def _with_checksums(masked: bytes, original: bytes) -> bytes:
    """Torch's artifact is a CRC, then fields behind their lengths. The last has a CRC of its own.

    Torch may be absent or of another version here, so a CRC is renewed only where one was found.
    """
    if masked == original:
        return masked
    outer = original.find(b"\n") + 1
    inner, following = outer, outer + _CRC_BYTES
    while following < len(original):
        inner = following + _LENGTH_BYTES
        if not (length := int.from_bytes(original[following:inner], "big")):
            break
        following = inner + length
    result = bytearray(masked)
    for start in (inner, outer):
        end = start + _CRC_BYTES
        if int.from_bytes(original[start:end], "big") == zlib.crc32(original[end:]):
            result[start:end] = zlib.crc32(result[end:]).to_bytes(_CRC_BYTES, "big")
    return bytes(result)


def _without_values(stored: dict[str, Any]) -> dict[str, Any]:
    """A manifest without `digests` spells values out, in texts that cannot be taken apart."""
    lines = stored.get("structure")
    return {name: stored[name] for name in _HARMLESS_FIELDS if name in stored} | {
        "digests": True,
        "structure": [digest(str(line)) for line in lines] if isinstance(lines, list) else [],
        "arguments": digest(str(stored.get("arguments"))),
        "sources": {_pathless(name): value for name, value in stored["sources"].items()},
        "globals": {_pathless(name): digest(value) for name, value in stored["globals"].items()},
        **_output(stored),
    }


def _without_folders(fields: dict[str, Any]) -> dict[str, Any]:
    """A node pack's modules are named by their path. Code whose guards lose one is never used."""
    masked: dict[str, Any] = _with_masked_texts(fields)
    if any(masked[name] != fields[name] for name in ("sources", "globals", "output")):
        masked["environment"] |= {"a node pack's folder": "left out"}
    return masked


def _with_masked_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(map(_with_masked_texts, value.items()))
    if isinstance(value, list | tuple):
        return list(map(_with_masked_texts, value))
    if not (isinstance(value, str) and re.search(r"[\\/]", value)):
        return value
    data = value.encode(errors="replace")
    return _masked(data, _private_spans(data)).decode(errors="replace")


def _pathless(name: str) -> str:
    """ComfyUI names a node pack's modules after its folder."""
    return digest(name) if "/" in name or "\\" in name else name


def _output(stored: dict[str, Any]) -> dict[str, Any]:
    """A block may return a value that it read. Without that, its code must never be used."""
    if '"constant"' not in json.dumps(stored["output"]):
        return {"output": stored["output"]}
    return {"output": [], "environment": stored["environment"] | {"its result": "left out"}}
