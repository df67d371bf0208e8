"""Starts a ComfyUI of our own on loopback, which cannot outlive this process."""

import argparse
import importlib.util
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..base.cleanup import Keeper
from .client import Client, Lost

_TIME_TO_START = 900.0  # seconds; some packs install things
_PYTHONS = (
    ".venv/bin/python", "venv/bin/python", ".venv/Scripts/python.exe", "venv/Scripts/python.exe",
    "../python_embeded/python.exe",
)  # fmt: skip
#: ComfyUI's flags that a user cannot pass on.
OURS = ("--listen", "--port", "--temp-directory", "--tls-keyfile", "--tls-certfile")


class CannotStart(Exception):
    """Trying again would not help."""


@dataclass(frozen=True)
class Install:
    """Its paths are those of the machine that runs it."""

    folder: Path
    python: str | None = None
    flags: tuple[str, ...] = ()

    def flag(self, name: str) -> str | None:
        """The value of one of ComfyUI's flags, empty if it has none, or None if it is absent."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument(name, dest="value", nargs="?", const="")
        value: str | None = parser.parse_known_args(self.flags)[0].value
        return value

    def directory(self, name: str) -> Path:
        """Its `output` or `user` folder."""
        chosen = self.flag(f"--{name}-directory") or Path(self.flag("--base-directory") or "", name)
        return self.folder / chosen

    def command(self) -> list[str]:
        if not (main := self.folder / "main.py").is_file():
            raise CannotStart(f"{self.folder} has no main.py. Pass ComfyUI's folder as --comfyui")
        python = self.python
        if python is None and importlib.util.find_spec("torchsde") is None:  # this is not its own
            python = next((str(p) for name in _PYTHONS if (p := self.folder / name).exists()), None)
        database = ["--database-url", "sqlite:///:memory:"]  # the user's own ComfyUI locks the file
        return [python or sys.executable, str(main), *database, *self._without_scan(), *self.flags]

    def _without_scan(self) -> list[str]:
        """Later releases index every model and output at their start, unless told not to."""
        wanted = "--disable-assets"
        with suppress(OSError):
            known = f'"{wanted}"'.encode() in (self.folder / "comfy" / "cli_args.py").read_bytes()
            if known and not any("assets" in flag for flag in self.flags if flag[:2] == "--"):
                return [wanted]
        return []


class ComfyUI:
    def __init__(
        self, install: Install, flags: Sequence[str], env: Mapping[str, str], log: Path | None
    ) -> None:
        command = [*install.command(), *flags]
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.client = Client(f"http://127.0.0.1:{port}")
        self._keeper = Keeper()
        # At its start ComfyUI empties its temporary folder, which another one may be using.
        self._scratch = str(self._keeper.folder)
        self._log = log or self._keeper.folder / "comfyui.log"
        command += ["--listen", "127.0.0.1", "--port", str(port), "--disable-auto-launch"]
        try:
            with self._log.open("ab") as file:
                self._log_start = file.tell()
                self._process = self._keeper.start(
                    [*command, "--temp-directory", self._scratch], cwd=install.folder,
                    env={**env, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
                    stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT,
                )  # fmt: skip
        except OSError as error:
            self._keeper.close()
            raise CannotStart(f"{error.filename or command[0]}: {error.strerror}") from None

    def wait_until_ready(self) -> None:
        """Raises `Lost` if it was killed or found its port taken, since another try may work."""
        deadline = time.monotonic() + _TIME_TO_START
        while (ending := self.ending(wait=0.1)) is None:
            with suppress(Lost):
                if self._scratch in self.client.stats(patience=5).get("argv", ()):
                    return
            if time.monotonic() > deadline:
                raise CannotStart(f"ComfyUI did not answer in {_TIME_TO_START / 60:.0f} minutes")
        if self._process.returncode < 0 or "bind on address" in ending:
            raise Lost(ending)
        advice = ". If that is not its Python, pass --python" * ("No module named" in ending)
        raise CannotStart(ending + advice)

    def ending(self, wait: float) -> str | None:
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

    def stop(self) -> None:
        self._keeper.close()
