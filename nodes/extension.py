"""Lists the nodes and adds the routes when ComfyUI loads the plugin."""

import asyncio
from contextlib import suppress

from comfy_api.latest import ComfyExtension, io

from warmstart.torchutil import toolchain

from . import onediff
from .comfyui.jobs import server
from .comfyui.services import store_folder
from .compile_controlnet import CompileControlNet
from .compile_model import CompileModel
from .load_compiled_cache import LoadCompiledCache
from .panel import routes
from .switch_lora import SwitchLora
from .vae_speedup import VaeSpeedup


class WarmstartExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        routes.register()  # here, since an old ComfyUI never calls `on_load`
        _preload_compiler_after_start()
        compilers: list[type[io.ComfyNode]] = [
            CompileModel, LoadCompiledCache, CompileControlNet, VaeSpeedup,
            *onediff.unclaimed_nodes(),
        ]  # fmt: skip
        for node in compilers:
            # Its result reports to the node that made it, so ComfyUI must not give it to another.
            node.NOT_IDEMPOTENT = True
        return [*compilers, SwitchLora]


_DELAY = 0.2  # seconds; ComfyUI's own start goes first


def _preload_compiler_after_start() -> None:
    """Imports what loads compiled code once the server is up, if the store has any to load."""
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
            from warmstart.compiler.backlog import import_compiler

            import_compiler()
