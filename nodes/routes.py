"""The HTTP routes."""

from aiohttp import web
from server import PromptServer

from warmstart import toolchain

from .process import engine, loras


def register() -> None:
    server = getattr(PromptServer, "instance", None)
    if server is not None:  # scripts load nodes without a server
        server.routes.get("/warmstart/status")(_status)


async def _status(request: web.Request) -> web.Response:
    if problem := toolchain.torch_problem():
        return web.json_response({"error": problem}, status=503)
    return web.json_response(engine().snapshot() | {"loras": loras().snapshot()})
