"""Reads the files that a user hands to a batch."""

import json
import re
from pathlib import Path
from typing import Any

MAX_BYTES = 64 * 2**20


def read(path: Path, encoding: str | None = None, remedy: str = "Save it as UTF-8") -> str:
    """UTF-8, or what its byte order mark says. All line ends become one character."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path.name} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x89PNG")):
        raise ValueError(f"{path.name} is not text. Export a workflow as JSON, and a sheet as CSV")
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path.name}, line {line}, is not {error.encoding}. {remedy}") from None
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    # Pasted from a chat, with its fence. The lines keep their numbers.
    fenced = text.lstrip().startswith("```") and text.rstrip().endswith("\n```")
    return re.sub(r"```.*", "", text.rstrip().removesuffix("```"), count=1) if fenced else text


def parse_json(text: str) -> Any:
    """Raises `ValueError` with words that follow the name of what was read."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise ValueError(f"is not JSON ({error.msg}: {line}column {error.colno})") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"gives {key!r:.60} two values")
        found[key] = value
    return found
