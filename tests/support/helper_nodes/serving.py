"""Spares tests the time that goes to waiting and to starting things again."""

import asyncio
import gc
import math
import sys

from aiohttp import web
from server import PromptServer

from . import node

_LOOK_EVERY, _LOOKS = 0.02, 100  # seconds; a client that asked this often would slow the job


@PromptServer.instance.routes.get("/helpers/history/{job}")
async def history(request):
    """As /history/{job}, but it waits a while for the job to end."""
    queue, job = PromptServer.instance.prompt_queue, request.match_info["job"]
    for _ in range(_LOOKS):
        if job in queue.history:
            break
        await asyncio.sleep(_LOOK_EVERY)
    return web.json_response(queue.get_history(prompt_id=job))


def services():
    """Warmstart's, under whatever name its folder has."""
    modules = sys.modules.copy().items()
    return next(module for name, module in modules if name.endswith(".comfyui.services")).services


@node("*")
def KeepCompiler():
    """Starting the compile process takes longer than compiling a tiny block."""
    services().engine.queue._linger = math.inf


@node("*")
def FreezeHeap():
    """ComfyUI collects all garbage every ten seconds. This takes the imports out of that."""
    gc.freeze()
