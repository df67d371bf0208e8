"""Decides from the command's arguments which ComfyUIs do the work."""

import argparse
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..base.options import comfyui_store, path_in, store_override, user_store
from ..store.store import Store
from .client import Client, Lost
from .launch import OURS, Install
from .workers import Running, Started, Worker

USUAL_SERVER = "http://127.0.0.1:8188"


def check(args: argparse.Namespace) -> None:
    """Refuses arguments that contradict each other."""
    if args.server and (given := _for_starting(args)):
        raise ValueError(f"{given} is for a ComfyUI that is started for you, and not for --server")
    if args.workers and not args.ray:
        raise ValueError("--workers needs --ray")
    flags = Install(Path(), flags=tuple(args.flags))
    for name in (*OURS, *(("--cuda-device", "--default-device") if args.ray else ())):
        if flags.flag(name) is not None:
            raise ValueError(f"ComfyUI's {name} is chosen for you. Leave it out")


def _for_starting(args: argparse.Namespace) -> str | None:
    names = [f"--{name}" for name in ("ray", "comfyui", "python", "store") if getattr(args, name)]
    return next(iter(names + args.flags), None)


@contextmanager
def hired(
    args: argparse.Namespace, logs: Path | None, say: Callable[[str], None]
) -> Iterator[Sequence[Worker]]:
    if url := args.server or (not _for_starting(args) and _usual_server()):
        say(f"Using the ComfyUI at {url}.")
        yield [Running(url)]
        return
    install = Install(_folder(args), args.python, tuple(args.flags))
    if args.ray:
        from ..cluster import fleet

        store = Store(args.store or store_override() or _usual_store(install))
        with fleet.placed(args.ray, args.workers, install, store, logs, say) as workers:
            yield workers
        return
    say(f"Starting the ComfyUI in {install.folder}.")
    env = os.environ | ({"WARMSTART_CACHE_DIR": str(args.store)} if args.store else {})
    yield [Started("ComfyUI", install, env, logs and logs / "comfyui.log")]


def _usual_store(install: Install) -> Path:
    """That ComfyUI's, if it is on this machine too."""
    return comfyui_store(install.directory("user")) if install.folder.is_dir() else user_store()


def _usual_server() -> str | None:
    with suppress(Lost):
        Client(USUAL_SERVER).stats(patience=3)
        return USUAL_SERVER
    return None


def _folder(args: argparse.Namespace) -> Path:
    if chosen := args.comfyui or path_in("COMFYUI_PATH"):
        return Path(chosen)
    near = [args.checkout.parent.parent] if args.checkout else []
    for folder in (*near, Path.cwd(), Path.cwd() / "ComfyUI"):
        if (folder / "main.py").is_file() and (folder / "comfy").is_dir():
            return Path(folder)
    raise ValueError(
        "no ComfyUI was found. Pass its folder as --comfyui, or a running one as --server"
    )
