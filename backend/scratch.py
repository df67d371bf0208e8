"""Gives Inductor a plain folder to work in, where the usual ones would trip it.

It puts their paths on command lines unquoted, and passes them on in whatever encoding is at hand.
"""

import atexit
import functools
import getpass
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def overrides() -> dict[str, str]:
    """Environment variables. Usually there are none."""
    usual = [tempfile.gettempdir(), *(os.environ.get(name, "") for name in _CACHES)]
    with suppress(OSError, KeyError, ImportError):
        usual.append(getpass.getuser())  # Inductor's default folder is named after the user
    if all(map(_is_plain, usual)) or (folder := _private_folder()) is None:
        return {}
    caches = (os.path.join(folder, name) for name in ("inductor", "triton"))
    return dict(zip(_CACHES, caches, strict=True)) | {"TMPDIR": folder}


@contextmanager
def overridden() -> Iterator[bool]:
    """For this process. True if there are any overrides."""
    wanted = overrides()
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update(wanted)
    try:
        yield bool(wanted)
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _is_plain(path: str) -> bool:
    return path.isascii() and not set(path) & set(" '\"")


@functools.cache
def _private_folder() -> str | None:
    windows = (os.environ.get(name) for name in ("PUBLIC", "PROGRAMDATA"))
    for parent in filter(None, (tempfile.gettempdir(), *windows, "/tmp", "/var/tmp")):
        if _is_plain(parent):
            with suppress(OSError):
                folder = tempfile.mkdtemp(prefix="ws", dir=parent)
                atexit.register(shutil.rmtree, folder, ignore_errors=True)
                return folder
    return None
