"""The ComfyUIs that run jobs: one that was there already, or one that we start on loopback."""

import argparse
import importlib.util
import os
import socket
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.cleanup import TempFolder
from ..base.errors import is_out_of_memory
from ..base.interpreter import this_python
from .client import SUBFOLDER, Client, File, Lost, Rejected, Result

#: ComfyUI's flags that a user cannot pass on.
RESERVED_FLAGS = ("--listen", "--port", "--temp-directory", "--tls-keyfile", "--tls-certfile")
_TIME_TO_RETURN = 60.0  # seconds
_TIME_TO_START = 900.0  # some packs install things
_PYTHONS = (
    ".venv/bin/python", "venv/bin/python", ".venv/Scripts/python.exe", "venv/Scripts/python.exe",
    "../python_embeded/python.exe",
)  # fmt: skip


class CannotStart(Exception):
    """Trying again would not help."""


def flag_value(flags: Sequence[str], name: str) -> str | None:
    """Empty if that flag of ComfyUI's has no value, and None if it is absent."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(name, dest="value", nargs="?", const="")
    value: str | None = parser.parse_known_args(flags)[0].value
    return value


@dataclass(frozen=True)
class Install:
    """A ComfyUI on disk. Its paths are those of the machine that runs it."""

    folder: Path
    python: str | None = None
    flags: tuple[str, ...] = ()

    def directory(self, name: str) -> Path:
        """Its `output` or `user` folder."""
        usual = Path(flag_value(self.flags, "--base-directory") or "", name)
        return self.folder / (flag_value(self.flags, f"--{name}-directory") or usual)

    def command(self) -> list[str]:
        if not (main := self.folder / "main.py").is_file():
            raise CannotStart(f"{self.folder} has no main.py. Pass ComfyUI's folder as --comfyui")
        python = self.python
        if python is None and importlib.util.find_spec("torchsde") is None:  # this is not its own
            python = next((str(p) for name in _PYTHONS if (p := self.folder / name).exists()), None)
        ours = ["--database-url", "sqlite:///:memory:"]  # the user's own ComfyUI locks the file
        ours += ["--max-upload-size", "100000"]  # a video may well have more than its 100 MB
        # Later releases index every model and output at their start, unless told not to.
        with suppress(OSError):
            known = b'"--disable-assets"' in (self.folder / "comfy" / "cli_args.py").read_bytes()
            if known and not any("assets" in flag for flag in self.flags if flag[:2] == "--"):
                ours.append("--disable-assets")
        return [*([python] if python else this_python()), str(main), *ours, *self.flags]


class RunningServer(Client):
    """It keeps its own copies of the results, and may have other people's jobs."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.name, self._closed = url, False
        self._counters_at_start: dict[str, int] | None = None

    def start(self) -> None:
        deadline = time.monotonic() + (0 if self._counters_at_start is None else _TIME_TO_RETURN)
        while True:
            try:
                self.stats(timeout=30)
                self.cancel()
                break
            except (Lost, Rejected) as error:
                if self._closed or time.monotonic() >= deadline:
                    raise CannotStart(str(error)) from None
                time.sleep(0.5)
        self._counters_at_start = super().counters()

    def counters(self) -> dict[str, int]:
        before = self._counters_at_start or {}
        return {name: count - before.get(name, 0) for name, count in super().counters().items()}

    def close(self) -> None:
        self._closed = True
        with suppress(Exception):  # if it is away, so are the jobs
            self.cancel()


class StartedServer(Client):
    """It cannot outlive this process, and keeps no file that is safe in the output folder."""

    def __init__(
        self, name: str, install: Install, env: Mapping[str, str], log: Path | None,
        output: Path | None = None,
    ) -> None:  # fmt: skip
        """With an `output` of its own, no two workers can pick the same name for a file."""
        super().__init__("http://127.0.0.1")  # each start picks a port
        self.name, self._install, self._chosen_log = name, install, log
        self._env = {"WARMSTART_WHEN": "before_sampling", **env}
        self._env |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}  # for the log
        self._output = output or install.directory("output")
        self._flags = ["--output-directory", str(output)] if output else []
        self._emptied = {output} if output else set()
        self._lock, self._closed = threading.RLock(), False
        self._temp: TempFolder | None = None

    def start(self) -> None:
        """Raises `Lost` if it was killed or found its port taken, since another try may work."""
        with self._lock:
            if self._closed:
                raise CannotStart("the run has ended")
            self.stop()
            temp = str(self._launch())
        deadline = time.monotonic() + _TIME_TO_START
        while (ending := self._ending(wait=0.1)) is None:
            with suppress(Lost):
                if temp in Client(self.url).stats(timeout=5).get("argv", ()):  # it is ours
                    return
            if time.monotonic() > deadline:
                raise CannotStart(f"ComfyUI did not answer in {_TIME_TO_START / 60:.0f} minutes")
        if self._process.returncode < 0 or "bind on address" in ending:
            raise Lost(ending)
        advice = ". If that is not its Python, pass --python" * ("No module named" in ending)
        raise CannotStart(ending + advice)

    def result(self, prompt_id: str) -> Result:
        result = super().result(prompt_id)
        error = result.error or ""
        if "CUDA error" in error and not is_out_of_memory(Exception(error)):
            raise Lost(error)  # every later job in that process would fail too
        return result

    def discard(self, files: list[File]) -> None:
        for file in files:
            if Path(file.subfolder).parts[:1] == (SUBFOLDER,):
                self._emptied.add(folder := self._output / file.subfolder)
                with suppress(OSError):
                    (folder / file.name).unlink()

    def forget_models(self) -> None:
        """It has read none yet."""

    def stop(self) -> None:
        with self._lock:
            if self._temp is not None:
                self._temp.close()
            self._temp, self._queued = None, []

    def close(self) -> None:
        self._closed = True
        self.stop()
        top = self._install.directory("output")
        for folder in sorted(self._emptied, reverse=True):
            with suppress(OSError):  # what a node saved without saying so stays
                while top in folder.parents:
                    folder.rmdir()
                    folder = folder.parent

    def _launch(self) -> Path:
        """Returns its temporary folder, which is its own since ComfyUI empties it at its start."""
        command = [*self._install.command(), *self._flags, "--disable-auto-launch"]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        temp = self._temp = TempFolder()
        self._log = self._chosen_log or temp.path / "comfyui.log"
        command += ["--listen", "127.0.0.1", "--port", str(port)]
        try:
            with self._log.open("ab") as log:
                self._log_start = log.tell()
                self._process = temp.run(
                    [*command, "--temp-directory", str(temp.path)], cwd=self._install.folder,
                    env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT,
                )  # fmt: skip
        except OSError as error:
            self.stop()
            raise CannotStart(f"{error.filename or command[0]}: {error.strerror}") from None
        return temp.path

    def _send(self, *request: Any, **settings: Any) -> bytes:
        if self._temp is None:
            raise Lost("its ComfyUI is not running")
        try:
            return super()._send(*request, **settings)
        except Lost as error:
            raise Lost(self._ending(wait=2) or str(error)) from None

    def _ending(self, wait: float) -> str | None:
        """How it ended, if it has."""
        try:
            status = self._process.wait(wait)
        except subprocess.TimeoutExpired:
            return None
        if status < 0:
            return f"ComfyUI was ended by signal {-status}"
        last = ""
        with suppress(OSError), self._log.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 2000, self._log_start))
            last = file.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"ComfyUI ended with status {status} ({last.strip():.300})"
