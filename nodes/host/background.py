"""Gives background compiles their turn while ComfyUI runs no job.

A cache provider is ComfyUI's one hook on the start of a job. Ours caches nothing, and is
registered only while something compiles.
"""

import logging
import threading
import time
from typing import Any

import comfy.model_management as mm
from comfy_execution import cache_provider

from warmstart.host.jobs import IdleWork

from ..comfyui.jobs import job_queue

_LOOK_EVERY = 0.1  # seconds


def attend(backlog: IdleWork) -> bool:
    """Call it on the thread that runs jobs. False if the caller must trace for itself."""
    if (queue := job_queue()) is None:
        return False
    if not any(isinstance(p, _Attendant) for p in cache_provider._get_cache_providers()):
        attendant = _Attendant(backlog, queue)
        cache_provider.register_cache_provider(attendant)
        try:
            threading.Thread(target=attendant.watch, name="warmstart-idle", daemon=True).start()
        except RuntimeError:  # the process may have no more threads
            cache_provider.unregister_cache_provider(attendant)
            return False
    return True


class _Attendant(cache_provider.CacheProvider):
    def __init__(self, backlog: IdleWork, queue: Any) -> None:
        self._backlog, self._queue = backlog, queue
        self._turn = threading.Lock()  # no job gets past its start while the other thread has it

    def watch(self) -> None:
        try:
            self._watch()
        except BaseException:
            cache_provider.unregister_cache_provider(self)  # so the next run starts another
            raise

    def _watch(self) -> None:
        while threading.main_thread().is_alive():  # CUDA calls during an exit can abort it
            with self._turn:
                if not self._queue.currently_running:
                    if not self._backlog.pending:
                        cache_provider.unregister_cache_provider(self)
                        return
                    self._catch_up(idle=not self._queue.queue)
            time.sleep(_LOOK_EVERY)

    def on_prompt_start(self, prompt_id: str) -> None:
        with self._turn:
            self._catch_up(idle=False)

    def _catch_up(self, *, idle: bool) -> None:
        try:
            self._backlog.catch_up(idle=idle)
        except mm.InterruptProcessingException:  # ComfyUI's layers look for it, even in a trace
            mm.interrupt_current_processing(bool(self._queue.currently_running))
        except Exception:
            logging.debug("Warmstart: background compiling was held up.", exc_info=True)

    def should_cache(self, *_: object) -> bool:
        return False

    async def on_lookup(self, *_: object) -> None:
        pass

    async def on_store(self, *_: object) -> None:
        pass
