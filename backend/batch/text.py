"""Reads the files that a user hands to a batch."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_BYTES = 64 * 2**20


def read(path: Path, remedy: str, encoding: str | None = None) -> str:
    """Unicode of any kind, or `encoding`, with all line ends as one character.

    A legacy encoding is never guessed, since a wrong guess would change a prompt unnoticed.
    """
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path.name} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path.name}, line {line}, is not {error.encoding} text. {remedy}"
        ) from None
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    # Pasted from a chat, with its fence. The lines keep their numbers.
    fenced = text.lstrip().startswith("```") and text.rstrip().endswith("\n```")
    return re.sub(r"```.*", "", text.rstrip().removesuffix("```"), count=1) if fenced else text


def lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    trimmed = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    return ((number, line) for number, line in enumerate(trimmed, 1) if line)


def parse_json(text: str, subject: str) -> Any:
    """`subject` is what an error calls the text."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        problem = f"is not JSON ({error.msg}: {line}column {error.colno})"
    except RecursionError:
        problem = "is nested too deeply"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"{subject} {problem}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"gives {key!r:.60} two values")
        found[key] = value
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
