"""Installs the working tree as users do: as a clone, as the registry's archive, or with pip."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from . import CHECKOUT

_OFFLINE = (
    "DO_NOT_TRACK", "COMFY_NO_UPDATE_CHECK", "COMFY_CLI_NO_REMOTE_REFRESH",
    "COMFY_KNOWLEDGE_DISABLE",
)  # fmt: skip


def _git(*arguments):
    who = ["-c", "user.name=tests", "-c", "user.email=tests@invalid", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *who, *arguments], check=True, capture_output=True)


def clone(target, scratch):
    """With uncommitted work too, and like any clone without what git ignores."""
    repository = scratch / "origin.git"
    _git("init", "--bare", repository)
    for command in (["add", "--all"], ["commit", "--message", "The working tree"]):
        _git("-C", CHECKOUT, "--git-dir", repository, "--work-tree", CHECKOUT, *command)
    _git("clone", repository, target)
    return target


def unpack_archive(target, scratch):
    source = clone(scratch / "source", scratch)
    comfy("node", "pack", cwd=source, home=scratch)
    with zipfile.ZipFile(source / "node.zip") as archive:
        archive.extractall(target)
    return target


def comfy(*arguments, cwd, home):
    """Runs comfy-cli, offline and with settings of its own. Returns all that it printed."""
    pytest.importorskip("comfy_cli", reason="`python dev.py test` installs it")
    env = {k: v for k, v in os.environ.items() if not k.upper().endswith("_PROXY")}
    env |= dict.fromkeys(("HOME", "USERPROFILE", "XDG_CONFIG_HOME"), str(home))
    done = subprocess.run(
        [sys.executable, "-P", "-m", "comfy_cli", "--skip-prompt", *map(str, arguments)],
        cwd=cwd, env=env | dict.fromkeys(_OFFLINE, "1"), capture_output=True, encoding="utf-8",
        stdin=subprocess.DEVNULL,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def pip(python, *arguments, cwd):
    """Offline, so that it can only use what is there. Returns what it printed."""
    command = [python, "-m", "pip", *arguments, "--no-index", "--no-build-isolation"]
    done = subprocess.run(command, cwd=cwd, env=outside(), capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def outside():
    """The variables of a process that knows nothing of the checkout."""
    ours = ("PYTHONPATH", "WARMSTART_", "PIP_")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


def environment(folder):
    """A new one with this Python's packages, as a user has theirs. Returns its paths by name."""
    venv.create(folder, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", dict.fromkeys(("base", "platbase"), str(folder)))
    own = (CHECKOUT, CHECKOUT / "tests")
    packages = [path for path in sys.path if Path(path).resolve() not in own]
    packages = [path for path in packages if any(Path(path).glob("*.dist-info"))]
    Path(paths["purelib"], "theirs.pth").write_text("\n".join(packages), encoding="utf-8")
    return {name: Path(path) for name, path in paths.items()}
