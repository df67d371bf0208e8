"""Other processes for tests to start, and to wait for."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from . import CHECKOUT

_PRELUDE = "import sys\nimport support\nsupport.load_plugin()\n"


def python(code, *arguments, env=None, through=(), group=None):
    """Runs code with the plugin loaded. `through` is a command that starts Python."""
    return subprocess.Popen(
        [*through, sys.executable, "-c", _PRELUDE + code, *map(str, arguments)],
        cwd=CHECKOUT / "tests",
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=None if group is None else lambda: os.setpgid(0, group),
    )


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def mounted(folder, *arguments):
    """`mount ARGUMENTS folder` in a namespace of its own. Yields the way there from outside."""
    script = 'mount "$@" && echo mounted && read -r _'
    command = ["unshare", "-Urm", "sh", "-c", script, "sh", *map(str, arguments), str(folder)]
    try:
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    except FileNotFoundError:
        pytest.skip("needs unshare")
    with holder:
        if not holder.stdout.readline():
            pytest.skip("needs a mount namespace")
        yield Path(f"/proc/{holder.pid}/root{folder}")
