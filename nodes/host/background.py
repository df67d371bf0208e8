"""Gives background compiles their turn while ComfyUI runs no job.

The turns are short, and the start of a job waits for the one that is under way. A cache provider is
ComfyUI's one hook on that start. Ours caches nothing, and is registered only while something
compiles.
"""

import logging
import threading
from typing import Any

import comfy.model_management as mm
from comfy_execution import cache_provider

from warmstart.host.jobs import IdleWork

from ..comfyui.jobs import job_queue, poll

_LOOK_EVERY = 0.1  # seconds


def run_between_jobs(work: IdleWork) -> bool:
    """Call it on the thread that runs jobs. False if there is no server."""
    if (queue := job_queue()) is None:
        return False
    if not any(isinstance(p, _IdleRunner) for p in cache_provider._get_cache_providers()):
        runner = _IdleRunner(work, queue)
        cache_provider.register_cache_provider(runner)
        try:
            poll("warmstart-idle", _LOOK_EVERY, runner.look, runner.unregister)
        except RuntimeError:  # the process may have no more threads
            runner.unregister()
            return False
    return True


class _IdleRunner(cache_provider.CacheProvider):
    def __init__(self, work: IdleWork, queue: Any) -> None:
        self._work, self._queue = work, queue
        self._turn = threading.Lock()  # no job gets past its start while the other thread has it

    def unregister(self) -> None:
        """The next run that has something to compile starts another."""
        cache_provider.unregister_cache_provider(self)

    def look(self) -> bool:
        """False once nothing is left."""
        while not self._queue.queue and not self._queue.currently_running:
            with self._turn:
                if self._queue.currently_running:
                    break
                if not self._work.pending:
                    self.unregister()
                    return False
                if not self._catch_up():
                    break
        return True

    def on_prompt_start(self, prompt_id: str) -> None:
        with self._turn:
            self._work.begin_job()

    def _catch_up(self) -> bool:
        try:
            return self._work.catch_up()
        except mm.InterruptProcessingException:  # ComfyUI's layers look for it, even in a trace
            mm.interrupt_current_processing(bool(self._queue.currently_running))
        except Exception:
            logging.debug("Warmstart: background compiling was held up.", exc_info=True)
        return False

    def should_cache(self, *_: object) -> bool:
        return False

    async def on_lookup(self, *_: object) -> None:
        pass

    async def on_store(self, *_: object) -> None:
        pass
