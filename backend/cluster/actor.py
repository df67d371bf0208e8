"""What Ray places on a GPU: a ComfyUI that we start, with its side of the exchange."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..base.cleanup import Keeper
from ..batch.launch import Install
from ..batch.workers import SUBFOLDER, Started
from .exchange import Exchange


class Settings(NamedTuple):
    install: Install
    env: dict[str, str] | None  # None on another machine, which has its own
    overrides: dict[str, str]
    logs: Path | None


class Actor(Started):
    """Its calls come on several threads, since two of them wait for long."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._keeper = Keeper()
        self._exchange = Exchange(self._keeper.folder)
        env = _environment(settings) | self._exchange.variables
        log = settings.logs and settings.logs / f"comfyui-{name.replace(' ', '-')}.log"
        output = settings.install.directory("output") / SUBFOLDER / uuid.uuid4().hex[:8]
        super().__init__(name, settings.install, env, log, output)

    def start_with(self, first_bundle: bytes) -> None:
        if not self._exchange.count:
            self._exchange.receive([first_bundle])
        self.start()

    def wait_for_request(self) -> int | None:
        return self._exchange.wait_for_request()

    def grant(self, bundles: Sequence[bytes]) -> bytes | None:
        return self._exchange.grant(bundles)

    def retire(self) -> bytes | None:
        """Returns the kernels that it built outside its turns."""
        self.close()
        try:
            return self._exchange.unshared()
        finally:
            self._keeper.close()


def _environment(settings: Settings) -> dict[str, str]:
    # With these, Ray tells a process which devices it may use.
    devices = {k: v for k, v in os.environ.items() if "_VISIBLE_" in k or "DEVICE_SELECTOR" in k}
    base = os.environ if settings.env is None else settings.env
    inherited = {name: value for name, value in base.items() if not name.startswith("RAY_")}
    return inherited | devices | settings.overrides | {"WARMSTART_WHEN": "before_sampling"}
