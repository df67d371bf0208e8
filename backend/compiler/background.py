"""Moves background compiles on, at the moments when that disturbs no job."""

import logging
import threading
from contextlib import suppress

import torch

from ..base.status import Status
from ..host import Host
from .queue import CompileQueue, JobState


class BackgroundCompiles:
    """Use it on the thread that runs the host's jobs, or while none runs.

    A trace takes seconds, and a CUDA call from another thread can void a capture.
    """

    def __init__(self, queue: CompileQueue, status: Status) -> None:
        self._queue, self._status = queue, status
        self._made_room = False

    @property
    def pending(self) -> bool:
        return bool(self._queue.pending)

    @property
    def needs_vram(self) -> bool:
        return any(job.state is JobState.TRACED and not job.urgent for job in self._queue.jobs)

    def catch_up(self, *, idle: bool) -> None:
        """Traces what runs have put off. `idle` means that no job runs or has been asked for."""
        jobs = self._queue.jobs
        for host in {job.host.device: job.host for job in jobs}.values():
            self.share_vram(host, idle=idle)
        untraced = [job for job in jobs if job.state is JobState.UNTRACED]
        for job in untraced:
            self._queue.prepare(job)
        if untraced and idle:
            import_compiler()

    def share_vram(self, host: Host, *, idle: bool = False) -> None:
        """Lets as many workers use the GPU as it has VRAM to spare for.

        So a card that is full and never idle compiles nothing in the background.
        """
        if host.device.type == "cpu":
            return
        running = self._queue.running_on(host.device)
        if idle and not running and not self._made_room:
            host.memory.make_room_for_compiler()
        self._made_room = idle  # once for each pause, since it costs the host some weights
        count = host.memory.compilers_that_fit(running, idle=idle)
        self._queue.allow(host.device, count)
        if not count and self.needs_vram:
            self._status.say_once("compiling waits until VRAM is spare.", logging.INFO)

    def give_way(self, device: torch.device) -> None:
        """Ends the workers that nobody waits for. Their jobs start again later."""
        self._queue.allow(device, 0)


def import_compiler() -> None:
    """Starts on the seconds of imports that the first load of compiled code would wait for."""

    def work() -> None:
        with suppress(Exception):  # that load will meet the same error, and report it
            from . import inductor

            inductor.hash_libraries()

    with suppress(RuntimeError):  # without a thread to spare, that load does them itself
        threading.Thread(target=work, name="warmstart-import").start()
