"""Lists the nodes and adds the routes when ComfyUI loads the plugin."""

import asyncio
from contextlib import suppress

from comfy_api.latest import ComfyExtension, io

from warmstart.store import prune
from warmstart.store.store import Store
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

_PRELOAD_DELAY = 0.2  # seconds; ComfyUI's own start goes first


class WarmstartExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        routes.register()  # here, since an old ComfyUI never calls `on_load`
        if server() is not None and not toolchain.torch_problem():
            server().app.on_startup.append(_on_startup)
        compilers: list[type[io.ComfyNode]] = [
            CompileModel, LoadCompiledCache, CompileControlNet, VaeSpeedup,
            *onediff.unclaimed_nodes(),
        ]  # fmt: skip
        for node in compilers:
            # Its result reports to the node that made it, so ComfyUI must not give it to another.
            node.NOT_IDEMPOTENT = True
        return [*compilers, SwitchLora]


async def _on_startup(app: object) -> None:
    loop = asyncio.get_running_loop()
    loop.call_later(_PRELOAD_DELAY, loop.run_in_executor, None, _preload_compiler)


def _preload_compiler() -> None:
    """Spares the first job the import of torch's loader, if the store has any code to load."""
    with suppress(OSError):
        if prune.entries(Store(store_folder())):
            from warmstart.compiler.background import import_compiler

            import_compiler()
