"""Serves the panel and the templates from a checkout whose name has a space or an accent.

ComfyUI lists them under that name, but aiohttp finds no static folder whose name needs quoting.
"""

import functools
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

from .jobs import server

_FOLDERS = {"extensions": "web", "workflow_templates": "workflows"}


def register(checkout: Path) -> None:
    if server() is None or quote(checkout.name) == checkout.name:
        return
    # A pattern is matched with the path as it is spelt, but for its percent signs.
    name = "".join(f"\\U{ord(letter):08x}" for letter in checkout.name.replace("%", "%25"))
    for prefix, folder in _FOLDERS.items():
        serve = functools.partial(_serve, checkout / folder)
        server().routes.get(f"/{prefix}/{{checkout:{name}}}/{{file:.+}}")(serve)


async def _serve(folder: Path, request: web.Request) -> web.FileResponse:
    """The request's text is only ever compared."""
    for path in folder.rglob("*.*"):
        if path.relative_to(folder).as_posix() == request.match_info["file"]:
            return web.FileResponse(path)
    raise web.HTTPNotFound
