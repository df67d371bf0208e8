"""Imports what loads compiled code once the server is up, if the store has any to load."""

import asyncio
from contextlib import suppress

from warmstart.torchutil import toolchain

from .jobs import server
from .process import store_folder

_DELAY = 0.2  # seconds; ComfyUI's own start goes first


def register() -> None:
    if server() is not None and not toolchain.torch_problem():
        server().app.on_startup.append(_on_startup)


async def _on_startup(app: object) -> None:
    loop = asyncio.get_running_loop()
    loop.call_later(_DELAY, loop.run_in_executor, None, _import)


def _import() -> None:
    from warmstart.store import prune
    from warmstart.store.store import Store

    with suppress(OSError):
        if prune.entries(Store(store_folder())):
            from warmstart.compiler.background import import_compiler

            import_compiler()
