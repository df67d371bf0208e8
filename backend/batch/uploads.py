"""Sends each local picture to the workers that need it, once."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from .client import Rejected
from .graph.inputs import Input
from .graph.media import LocalFile
from .used_files import UsedFiles, stamp


class Receiver(Protocol):
    def upload(self, name: str, data: bytes) -> str: ...


class Uploads:
    def __init__(self, files: UsedFiles) -> None:
        self._files = files
        self._names: dict[Receiver, dict[Path, str]] = defaultdict(dict)
        self._turn = threading.Lock()  # workers on one machine have one input folder

    def sent(self, values: Mapping[Input, Any], worker: Receiver) -> dict[Input, Any]:
        """With each local file under the name that the worker has it by. Raises `Rejected`."""
        return {
            target: self._name(value, worker) if isinstance(value, LocalFile) else value
            for target, value in values.items()
        }

    def forget(self, worker: Receiver) -> None:
        """It may come back on another machine."""
        self._names.pop(worker, None)

    def _name(self, file: LocalFile, worker: Receiver) -> str:
        if (known := self._names[worker].get(file.path)) is not None:
            return known
        try:
            data = file.path.read_bytes()
        except OSError as error:
            raise Rejected(f"{file.path} cannot be read ({error.strerror})") from None
        if (now := stamp(data)) != self._files.of_input(file):
            raise Rejected(f"{file.path} has changed since the run began")
        # With its stamp in the name, it replaces nothing and is never taken for another.
        stem, suffix = os.path.splitext(file.path.name)
        name = f"{re.sub(r'[^A-Za-z0-9]+', '_', stem):.60}-{now}{suffix.lower()}"
        with self._turn:
            self._names[worker][file.path] = known = worker.upload(name, data)
        return known
