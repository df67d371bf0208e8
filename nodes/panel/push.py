"""Pushes news to the pages that run our script. With no panel open and no compile, it is asleep."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from ..comfyui.jobs import server

_TICK = 0.5  # seconds

#: The parts of an update, by name. A part is sent to a page when it differs from the last one sent.
Parts = dict[str, Any]


class Feed:
    def __init__(self, read: Callable[[bool], tuple[Parts, Parts]]) -> None:
        """`read(a_panel_is_open)` gives the parts for every page, and those for panels alone."""
        self._read = read
        self._pages: dict[str, bool] = {}  # by client id: whether its panel is open
        self._sent: dict[str, Parts] = {}
        self._woken = False
        self._error: str | None = None
        self._task: asyncio.Task[None] | None = None

    def serves(self, client: object) -> bool:
        return isinstance(client, str) and client in self._pages

    def watch(self, client: str, panel: bool) -> None:
        """On the server's thread. The page gets every part anew."""
        self._pages[client], self._sent[client] = panel, {}
        self._start()

    def wake(self) -> None:
        """From any thread."""
        if self._pages:
            server().loop.call_soon_threadsafe(self._start)

    def _start(self) -> None:
        self._woken = True
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._push())

    async def _push(self) -> None:
        while self._woken:
            self._woken = False
            for client in self._pages.keys() - server().sockets.keys():
                del self._pages[client], self._sent[client]
            if not self._pages:
                return
            panel = any(self._pages.values())
            brief, full = await asyncio.to_thread(self._try_to_read, panel)
            for client, is_open in self._pages.items():
                parts, sent = brief | full if is_open else brief, self._sent[client]
                if news := {k: part for k, part in parts.items() if sent.get(k, ...) != part}:
                    sent.update(news)
                    server().send_sync("warmstart", news, client)
            self._woken |= panel or bool(brief.get("compiling"))
            await asyncio.sleep(_TICK)

    def _try_to_read(self, panel: bool) -> tuple[Parts, Parts]:
        """A panel must not go on showing old figures as if they were live."""
        try:
            brief, full = self._read(panel)
        except Exception as error:
            if self._error != repr(error):
                logging.exception("Warmstart: the panel could not be updated.")
            brief, full, self._error = {}, {}, repr(error)
        else:
            self._error = None
        return brief, full | {"error": self._error}
