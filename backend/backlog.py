"""Moves background compiles on, at the moments when that disturbs no job."""

import logging
import threading
from contextlib import suppress

import torch

from . import memory
from .compile_queue import CompileQueue
from .host import Host
from .status import Status


class Backlog:
    """It traces and calls CUDA, so use it on the thread that runs jobs, or while none runs."""

    def __init__(self, queue: CompileQueue, status: Status) -> None:
        self._queue, self._status = queue, status
        self._made_room = False

    @property
    def pending(self) -> bool:
        return bool(self._queue.pending)

    def catch_up(self, *, idle: bool) -> None:
        """Between two jobs. `idle` means that the next one has not been asked for yet."""
        jobs = self._queue.jobs
        for host in {job.host.device: job.host for job in jobs}.values():
            self.share_vram(host, idle=idle)
        if self.trace() and idle:
            import_compiler()

    def trace(self) -> bool:
        """Traces the blocks that runs have put off. False if there were none."""
        jobs = [job for job in self._queue.jobs if job.prepare is not None]
        for job in jobs:
            self._queue.prepare(job)
        return bool(jobs)

    def share_vram(self, host: Host, *, idle: bool = False) -> None:
        """Lets as many workers use the GPU as it has VRAM to spare for."""
        if host.device.type != "cuda":
            return
        running = self._queue.running_on(host.device)
        if idle and not running and not self._made_room:
            memory.make_room_for_compiler(host)
        self._made_room = idle  # once for each pause, since it costs the host some weights
        count = memory.compilers_that_fit(host, running, idle=idle)
        self._queue.allow(host.device, count)
        if not count and any(job.task and not job.urgent for job in self._queue.jobs):
            self._status.say_once("compiling waits until VRAM is spare.", logging.INFO)

    def give_way(self, device: torch.device) -> None:
        self._queue.allow(device, 0)


def import_compiler() -> None:
    """Starts on the seconds of imports that the first load of compiled code would wait for."""

    def work() -> None:
        with suppress(Exception):  # that load will meet the same error, and report it
            from .compiler import inductor

            inductor.hash_libraries()

    threading.Thread(target=work, name="warmstart-import").start()
