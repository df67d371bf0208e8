"""Gives Inductor and Triton a folder for our code alone, which `prune` can therefore trim.

They put its path on command lines unquoted, and pass it on in whatever encoding is at hand.
"""

import atexit
import functools
import getpass
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..base.cleanup import TempFolder
from ..base.environ import variables_set

_OURS = "ws"  # short, since Inductor's paths take most of Windows' 260 characters
_one_at_a_time = threading.Lock()


@functools.cache
def inductor_folder() -> str:
    """Where Inductor works by itself. It is asked once, since `overridden` changes the answer."""
    user = "unknown_user"
    with suppress(OSError, KeyError, ImportError):
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    default = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    return os.path.abspath(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default)


def folder() -> Path:
    """A user's processes share it if they can, so that a restart finds the C++ that was built."""
    return Path(_private_folder() or inductor_folder(), _OURS)


def overrides() -> dict[str, str]:
    """The environment variables of a compile or a load."""
    ours, private = folder(), _private_folder()
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(ours), "TRITON_CACHE_DIR": str(ours / "triton")}
    return caches | ({"TMPDIR": private} if private else {})


@contextmanager
def overridden() -> Iterator[bool]:
    """For this process. True if the usual folders would trip Inductor."""
    with _one_at_a_time, variables_set(overrides()):
        yield _private_folder() is not None


@contextmanager
def plain_temp_folder() -> Iterator[None]:
    """For this process. On Windows, ptxas opens no file whose path is beyond the code page."""
    private, usual = _private_folder(), tempfile.tempdir
    tempfile.tempdir = private or usual
    try:
        yield
    finally:
        tempfile.tempdir = usual


def _is_plain(path: str) -> bool:
    return path.isascii() and not set(path) & set(" '\"")


@functools.cache
def _private_folder() -> str | None:
    """Only if the usual ones are not plain. It goes with this process, however that ends."""
    usual = [tempfile.gettempdir(), inductor_folder()]
    with suppress(OSError, KeyError, ImportError):
        usual.append(getpass.getuser())  # precompiled headers go to a folder named after the user
    if all(map(_is_plain, usual)):
        return None
    windows = (os.environ.get(name) for name in ("PUBLIC", "PROGRAMDATA"))
    for parent in filter(None, (tempfile.gettempdir(), *windows, "/tmp", "/var/tmp")):
        if _is_plain(parent):
            with suppress(OSError):
                private = TempFolder(parent)
                atexit.register(private.close)
                return str(private.path)
    return None
