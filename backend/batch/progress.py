"""Shows how far a batch is, on standard error: as a bar in a terminal, and as lines in a log."""

import sys
import time
from contextlib import suppress
from typing import Any

from ..console import printable

_LINE_EVERY = 10.0  # seconds


class Progress:
    def __init__(self) -> None:
        self._bar: Any = None
        self._total = self._count = self._failed = 0
        self._shown = time.monotonic()

    def say(self, message: str) -> None:
        (print if self._bar is None else self._bar.write)(printable(message), file=sys.stderr)

    def begin(self, total: int, done: int) -> None:
        self._total, self._count, self._shown = total, done, time.monotonic()
        if sys.stderr.isatty() and done < total:
            with suppress(ImportError):  # ComfyUI's Python has it
                from tqdm import tqdm

                self._bar = tqdm(total=total, initial=done, unit="job", dynamic_ncols=True)

    def advance(self, *, failed: bool) -> None:
        self._count += 1
        self._failed += failed
        failures = f"{self._failed} failed" if self._failed else ""
        if self._bar is not None:
            self._bar.set_postfix_str(failures, refresh=False)
            self._bar.update()
        elif time.monotonic() - self._shown > _LINE_EVERY or self._count == self._total:
            self._shown = time.monotonic()
            self.say(", ".join(filter(None, (f"{self._count} of {self._total} jobs", failures))))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
