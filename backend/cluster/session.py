"""Starts a Ray of our own on loopback, or joins a cluster. Ray reads its settings on import."""

import logging
import os
import re
import secrets
import shutil
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from ..base.cleanup import Keeper

LOCAL = "local"
_OLDEST_RAY = (2, 61)
_LOOPBACK = ("127.0.0.1", "::1")
_OBJECT_STORE_BYTES = 512 * 2**20  # it would reserve 30% of the RAM; larger results go to disk
_LONGEST_TEMP_PATH = 25  # Ray adds about 80 letters for its sockets, which may have 107
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a call after the end would start a Ray with its defaults
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # it would upload the current folder
}
_OURS_ONLY = {
    "RAY_AUTH_MODE": "token",
    # Whatever its name says, this is what keeps Ray on loopback on Linux too. An address of
    # 127.0.0.1 would be replaced by the LAN's.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # ComfyUI fills the RAM on purpose, and makes room itself
}


@contextmanager
def joined(address: str) -> Iterator[None]:
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH or not os.access("/tmp", os.W_OK)
    with closing(Keeper(None if short else "/tmp")) as keeper, ExitStack() as stack:
        if address == LOCAL:
            variables = _OURS_ONLY | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        else:
            variables = {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}
        stack.enter_context(_environment(_ALWAYS | variables))
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints there, and --json must not
        ray = _import_ray()
        stack.callback(ray.shutdown)
        settings = {
            "runtime_env": {"py_modules": [_package(keeper.folder)]},
            "log_to_driver": False, "logging_level": logging.ERROR,
        }  # fmt: skip
        if address == LOCAL:
            _start(ray, keeper.folder, settings)
        else:
            _connect(ray, address, settings)
        yield


def _import_ray() -> Any:
    remedy = 'Run `pip install "ray>={}.{}"` with this Python'.format(*_OLDEST_RAY)
    try:
        import ray
    except ImportError:
        raise ValueError(f"--ray needs Ray. {remedy}") from None
    if tuple(map(int, re.findall(r"\d+", ray.__version__)[:2])) < _OLDEST_RAY:
        raise ValueError(f"Ray {ray.__version__} is too old. {remedy}")
    return ray


def _package(folder: Path) -> str:
    """A copy under the name that it is imported by, so a worker's Python needs only Ray."""
    source, ignored = Path(__file__).parents[1], shutil.ignore_patterns("__pycache__")
    return str(shutil.copytree(source, folder / "warmstart", ignore=ignored))


def _start(ray: Any, folder: Path, settings: dict[str, Any]) -> None:
    # Even with its statistics off, Ray asks the clouds' metadata addresses where it is running,
    # unless its home folder has this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}", encoding="ascii")
    home = dict.fromkeys(("HOME", "USERPROFILE"), str(folder))
    try:
        with _environment(home | {"PYTHONUSERBASE": site.getuserbase()}):
            ray.init(
                LOCAL, num_cpus=0, object_store_memory=_OBJECT_STORE_BYTES, include_dashboard=False,
                _temp_dir=str(folder), **settings,
            )  # fmt: skip
    except Exception as error:
        raise ValueError(f"Ray did not start: {_words(error)}") from None
    if (found := ray.util.get_node_ip_address()) not in _LOOPBACK:
        raise ValueError(f"Ray listens on {found} instead of loopback, so it was ended")


def _connect(ray: Any, address: str, settings: dict[str, Any]) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and ("/" in host or not host or not port.isdecimal()):
        raise ValueError(
            f"{address!r} is no cluster's address. Write HOST:PORT of its head, or auto"
        )
    try:
        if address != "auto":  # Ray would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
        ray.init(address, **settings)
    except Exception as error:
        raise ValueError(
            f"the Ray cluster at {address} cannot be joined: {_words(error)}"
        ) from None


def _words(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
