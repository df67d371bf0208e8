"""The HTTP routes. None takes a path or loads code, and only POSTs change anything.

There is none for importing a bundle, since that runs its code.
"""

import asyncio
import functools
import json
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from aiohttp import web
from comfy.cli_args import args

from warmstart.base.errors import Unsupported
from warmstart.store import bundle, prune
from warmstart.torchutil import toolchain

from ..comfyui.jobs import server
from ..comfyui.services import services
from .compare import checked
from .diagnostics import report
from .side_jobs import Impossible
from .state import Panel, kept_bytes, status

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_MAX_BODY = 2**16  # bytes; it is parsed on the server's thread
_MAX_PROMPTS = 2**22  # bytes, of a body with prompts
_FORMS = ("application/x-www-form-urlencoded", "multipart/form-data", "text/plain")
#: web/client.js sends it. No other site can, since ComfyUI's CORS headers never allow it.
PANEL_HEADER = "Warmstart-Panel"


class Refused(Exception):
    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


def register() -> None:
    if server() is None:
        return
    services.listener = panel = Panel()
    for method, path, handler in (
        ("GET", "status", _in_thread(lambda _: status())),
        ("GET", "report", _in_thread(lambda _: report(panel), needs_engine=False)),
        ("GET", "store/export", _export),
        ("POST", "watch", functools.partial(_watch, panel)),
        ("POST", "cancel", _in_thread(lambda _: {"cancelled": services.engine.queue.cancel()})),
        ("POST", "free", _in_thread(_free)),
        ("POST", "measure", _in_thread(lambda body: panel.measure(_field(body, "id", int)))),
        ("POST", "resume", _in_thread(lambda _: panel.resume())),
        ("POST", "compare", _in_thread(functools.partial(_compare, panel), limit=_MAX_PROMPTS)),
        ("POST", "store/delete", _in_thread(lambda body: _remove(panel, _field(body, "id", str)))),
        ("POST", "store/clear", _in_thread(lambda _: _remove(panel, None))),
    ):
        add = server().routes.get if method == "GET" else server().routes.post
        add(f"/warmstart/{path}")(_guarded(handler))


def _guarded(handler: Handler) -> Handler:
    """ComfyUI's own check passes the origin `null`, and is off on a LAN and with CORS."""

    @functools.wraps(handler)
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            changes = request.method not in ("GET", "HEAD")
            if changes and is_foreign(request.headers, args.enable_cors_header):
                raise Refused(403, "a page of another origin may not change anything here")
            return await handler(request)
        except Refused as refusal:
            return web.json_response({"error": str(refusal)}, status=refusal.status)
        except Impossible as error:
            return web.json_response({"error": str(error)}, status=409)
        except OSError as error:
            return web.json_response({"error": error.strerror or str(error)}, status=500)

    return handle


def is_foreign(headers: Mapping[str, str], cors_origin: str | None) -> bool:
    """`cors_origin` is that of --enable-cors-header. Its default, `*`, vouches for nobody."""
    origin, site = headers.get("Origin"), headers.get("Sec-Fetch-Site")
    if origin is not None and origin == cors_origin:
        return False
    if site is not None:  # which browsers send only to HTTPS and to loopback
        return site not in ("same-origin", "none")
    if origin is None:  # a browser gives every POST one, if only "null"
        return False
    # A proxy may have rewritten the host.
    own_host = origin.partition("://")[2].lower() == headers.get("Host", "?").lower()
    return not own_host and PANEL_HEADER not in headers


def _in_thread(
    work: Callable[[dict[str, Any]], Any], needs_engine: bool = True, limit: int = _MAX_BODY
) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        if needs_engine:
            _require_engine()
        body = await _body(request, limit)
        return web.json_response(text=await asyncio.to_thread(lambda: json.dumps(work(body))))

    return handle


def _require_engine() -> None:
    if problem := toolchain.torch_problem():
        raise Refused(503, problem)


async def _body(request: web.Request, limit: int = _MAX_BODY) -> dict[str, Any]:
    """It may be absent. An empty form is refused, since any web page can post one."""
    raw, is_form = b"", request.method == "POST" and request.content_type in _FORMS
    while chunk := await request.content.read(_MAX_BODY):
        if len(raw := raw + chunk) > limit:
            raise Refused(413, f"the body is larger than the limit of {limit:,} bytes")
    try:
        body = json.loads(raw) if raw or is_form else {}
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise Refused(400, "the body must be a JSON object")
    return body


def _field(body: dict[str, Any], name: str, kind: type) -> Any:
    if type(body.get(name)) is not kind:
        words = {str: "a string", int: "a whole number", bool: "true or false", dict: "an object"}
        raise Refused(400, f"{name} must be {words[kind]}")
    return body[name]


async def _watch(panel: Panel, request: web.Request) -> web.Response:
    body = await _body(request)
    client, is_open = _field(body, "client_id", str), _field(body, "panel", bool)
    if client not in server().sockets:
        raise Refused(404, "no websocket has that client_id")
    panel.feed.watch(client, is_open)
    return web.json_response({})


def _free(_: object) -> dict[str, Any]:
    from ..attach.kept_memory import kept_memory

    kept = +kept_bytes(status())
    done = not kept or kept_memory.free(map(torch.device, kept))
    return {"bytes": kept.total(), "done": done}


def _compare(panel: Panel, body: dict[str, Any]) -> dict[str, Any]:
    body = {"kept": body.get("prompt"), "workflow": ""} | body
    try:
        prompt, kept = (checked(_field(body, name, dict)) for name in ("prompt", "kept"))
    except ValueError as error:
        raise Refused(400, str(error)) from None
    return panel.compare(prompt, kept, _field(body, "workflow", str) or None)


def _remove(panel: Panel, only: str | None) -> dict[str, Any]:
    """An id is only ever compared with those that the store lists."""
    store = services.engine.store
    items = [item for item in prune.entries(store) if only in (None, item.id)]
    if only is not None and not items:
        raise Refused(404, "the store has no such entry")
    removed = [item.id for item in prune.remove(store, items)]
    if only is None:
        prune.remove(store, prune.kernel_files(store))  # Windows keeps those that are loaded
        prune.trim_scratch(0)
    panel.forget_store()
    if stuck := len(items) - len(removed):
        raise Refused(409, f"{stuck} of {len(items)} entries could not be removed")
    return {"removed": removed}


async def _export(request: web.Request) -> web.StreamResponse:
    _require_engine()
    with tempfile.TemporaryDirectory(prefix="ws", ignore_cleanup_errors=True) as folder:
        target = Path(folder, "bundle.zip")
        await asyncio.to_thread(_write_bundle, target, request.query.getall("id", []))
        response = web.StreamResponse()
        response.content_type, response.content_length = "application/zip", target.stat().st_size
        response.headers["Content-Disposition"] = 'attachment; filename="warmstart-bundle.zip"'
        await response.prepare(request)
        with target.open("rb") as file:
            while chunk := await asyncio.to_thread(file.read, 2**20):
                await response.write(chunk)
    return response


def _write_bundle(target: Path, ids: list[str]) -> None:
    store = services.engine.store
    whole = [item.id for item in prune.listing(store, verify=True) if not item.problem]
    if not whole or not set(ids) <= set(whole):
        raise Refused(404, f"the store has no {'such ' if ids else ''}whole entry")
    try:
        bundle.export(store, target, list(dict.fromkeys(ids)) or whole)
    except (ValueError, Unsupported) as error:
        raise Refused(409, str(error)) from None
