"""What the commands share: paths from arguments, their outcome, and text that is safe to print."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    data: dict[str, Any]  # for --json
    lines: list[str]
    exit_status: int = 0
    complaint: str | None = None  # for standard error


def absolute_path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def printable(line: str) -> str:
    """Names come from files, and a console may lack their letters."""
    encoding = sys.stdout.encoding or "ascii"
    if not line.isprintable():
        line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
    return line.encode(encoding, "backslashreplace").decode(encoding)
