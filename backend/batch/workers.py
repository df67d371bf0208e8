"""What runs jobs: a ComfyUI that was there already, or one that we start."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from ..base.errors import is_out_of_memory
from .client import Client, Finished, Lost
from .launch import CannotStart, ComfyUI, Install
from .workflow import Prompt

#: In ComfyUI's output folder, all that a batch saves is below this one.
SUBFOLDER = "warmstart"
_TIME_TO_RETURN = 60.0  # seconds


class Worker(Protocol):
    """Any call but `close` may raise `Lost`. Then `start` is called again."""

    name: str

    def start(self) -> None:
        """Returns once it is ready and has no jobs. Raises `CannotStart`."""

    def node_types(self) -> dict[str, Any]: ...

    def submit(self, prompt: Prompt) -> str:
        """Raises `Rejected`."""

    def result(self, ticket: str) -> Finished: ...

    def counters(self) -> dict[str, int]:
        """By how much the status counters have risen since the last start."""

    def close(self) -> None:
        """Any thread may call it at any time."""


class Running:
    def __init__(self, url: str) -> None:
        self.name, self._client = url, Client(url)
        self._before: dict[str, int] | None = None
        self.node_types, self.submit = self._client.node_types, self._client.submit
        self.result = self._client.result

    def start(self) -> None:
        deadline = time.monotonic() + (0 if self._before is None else _TIME_TO_RETURN)
        while True:
            try:
                self._client.stats(patience=30)
                self._client.cancel()
                break
            except Lost as error:
                if time.monotonic() >= deadline:
                    raise CannotStart(str(error)) from None
                time.sleep(0.5)
        self._before = self._client.counters()

    def counters(self) -> dict[str, int]:
        before = self._before or {}
        return {name: n - before.get(name, 0) for name, n in self._client.counters().items()}

    def close(self) -> None:
        with suppress(Exception):  # if it is away, so are the jobs
            self._client.cancel()


class Started:
    def __init__(
        self, name: str, install: Install, env: Mapping[str, str], log: Path | None,
        output: Path | None = None,
    ) -> None:  # fmt: skip
        """With an `output` of its own, no two workers can pick the same name for a file."""
        self.name, self._install, self._log = name, install, log
        self._env = {"WARMSTART_WHEN": "before_sampling", **env}
        self._output = output or install.directory("output")
        self._flags = ["--output-directory", str(output)] if output else []
        self._emptied = {output} if output else set()
        self._lock, self._closed = threading.Lock(), False
        self._comfyui: ComfyUI | None = None

    def start(self) -> None:
        with self._lock:
            if self._closed:
                raise CannotStart("the run has ended")
            self._stop()
            comfyui = self._comfyui = ComfyUI(self._install, self._flags, self._env, self._log)
        comfyui.wait_until_ready()

    def node_types(self) -> dict[str, Any]:
        with self._client() as client:
            return client.node_types()

    def submit(self, prompt: Prompt) -> str:
        with self._client() as client:
            return client.submit(prompt)

    def result(self, ticket: str) -> Finished:
        with self._client() as client:
            finished = client.result(ticket)
        error = finished.error or ""
        if "CUDA error" in error and not is_out_of_memory(Exception(error)):
            raise Lost(error)  # every later job in that process would fail too
        for file in finished.files:
            if Path(file.subfolder).parts[:1] == (SUBFOLDER,):
                self._emptied.add(folder := self._output / file.subfolder)
                with suppress(OSError):
                    (folder / file.name).unlink()
        return finished

    def counters(self) -> dict[str, int]:
        with self._client() as client:
            return client.counters()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()
        top = self._install.directory("output")
        for folder in sorted(self._emptied, reverse=True):
            with suppress(OSError):  # what a node saved without saying so stays
                while top in folder.parents:
                    folder.rmdir()
                    folder = folder.parent

    def _stop(self) -> None:
        if self._comfyui is not None:
            self._comfyui.stop()
        self._comfyui = None

    @contextmanager
    def _client(self) -> Iterator[Client]:
        if (comfyui := self._comfyui) is None:
            raise Lost("its ComfyUI is not running")
        try:
            yield comfyui.client
        except Lost as error:
            raise Lost(comfyui.ending(wait=2) or str(error)) from None
