"""Starts a Ray of our own on loopback, or joins a cluster, and places a worker on each GPU.

Ray reads its settings on import, so it is imported only inside `joined`.
"""

import logging
import math
import os
import secrets
import shutil
import site
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from ...base.cleanup import TempFolder
from ...base.environ import variables_set
from ...base.machine import cores
from ...base.options import SAME_BITS, comfyui_store, store_override, user_store
from ...store.store import Store
from ..scheduler import Worker
from ..servers import Install, flag_value
from .sharing import SharedStore

LOCAL = "local"
_OLDEST_RAY = "2.61"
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
    with closing(TempFolder(None if short else "/tmp")) as temp, ExitStack() as stack:
        if address == LOCAL:
            variables = _OURS_ONLY | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        else:
            variables = {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}
        stack.enter_context(variables_set(_ALWAYS | variables))
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints there, and --json must not
        ray = _import_ray()
        stack.callback(ray.shutdown)
        settings = {
            "runtime_env": {"py_modules": [_package(temp.path)]},
            "log_to_driver": False, "logging_level": logging.ERROR,
        }  # fmt: skip
        if address == LOCAL:
            _start(ray, temp.path, settings)
        else:
            _connect(ray, address, settings)
        yield


@contextmanager
def workers(
    address: str, count: int | None, install: Install, store: Path | None, logs: Path | None,
    say: Callable[[str], None],
) -> Iterator[Sequence[Worker]]:  # fmt: skip
    local, env = address == LOCAL, dict(os.environ)
    # That ComfyUI's store, if it is on this machine too.
    usual = comfyui_store(install.directory("user")) if install.folder.is_dir() else user_store()
    shared = SharedStore(Store(store or store_override() or usual), say)
    with joined(address):
        import ray

        from .worker import RayWorker, Settings

        resources = ray.cluster_resources()
        count, gpus = _shares(count, int(resources.get("GPU", 0)), install, may_grow=not local)
        # Ray would give each one thread, and torch would give each all of them.
        threads = max(int(cores() if local else resources.get("CPU", 0)) // count, 1)
        overrides = {"OMP_NUM_THREADS": str(threads)}
        overrides |= {k: v for k, v in env.items() if k in overrides or k.startswith("WARMSTART_")}
        overrides |= {"WARMSTART_WHEN": "before_sampling", SAME_BITS: "1"}
        settings = Settings(install, env if local else None, overrides, logs if local else None)
        say(f"Starting {count} ComfyUI{'s' * (count > 1)} from {install.folder}, on Ray.")
        yield [RayWorker(f"worker {n}", settings, gpus, shared) for n in range(1, count + 1)]


def _shares(count: int | None, gpus: int, install: Install, *, may_grow: bool) -> tuple[int, float]:
    """The number of workers, and how much of a GPU each takes."""
    if flag_value(install.flags, "--cpu") is not None:
        return count or 1, 0
    if gpus:
        sharing = math.ceil((count or gpus) / gpus)
        return count or gpus, 1 if may_grow else math.floor(10_000 / sharing) / 10_000
    if count and may_grow:  # an autoscaler may add them
        return count, 1
    advice = "To wait for some, pass --workers" if may_grow else "To use the CPU, add `-- --cpu`"
    raise ValueError(f"Ray sees no GPU. {advice}")


def _import_ray() -> Any:
    remedy = f'Run `pip install "ray>={_OLDEST_RAY}"` with this Python'
    try:
        import ray
        from packaging.version import Version  # Ray brings it
    except ImportError:
        raise ValueError(f"--ray needs Ray. {remedy}") from None
    if Version(ray.__version__) < Version(_OLDEST_RAY):
        raise ValueError(f"Ray {ray.__version__} is too old. {remedy}")
    return ray


def _package(folder: Path) -> str:
    """A copy under the name that it is imported by, so a worker's Python needs only Ray."""
    source, ignored = Path(__file__).parents[2], shutil.ignore_patterns("__pycache__")
    return str(shutil.copytree(source, folder / "warmstart", ignore=ignored))


def _start(ray: Any, folder: Path, settings: dict[str, Any]) -> None:
    # Even with its statistics off, Ray asks the clouds' metadata addresses where it is running,
    # unless its home folder has this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}", encoding="ascii")
    home = dict.fromkeys(("HOME", "USERPROFILE"), str(folder))
    try:
        with variables_set(home | {"PYTHONUSERBASE": site.getuserbase()}):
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
