"""Moves background compiles on, at the moments when that disturbs no job.

Workers do nearly all of it. What is left for this process is to trace the blocks that only it has,
in slices, and to find VRAM for the few tasks that need the GPU.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial

import torch

from ..base.errors import ThreadBusy
from ..base.status import Status
from ..host import Host
from ..threads.hold import other_threads_held, other_threads_wait
from ..threads.slices import Sliced, until
from .queue import CompileQueue, Job, JobState

_SHARE = 0.08  # of the time of a run
# All in seconds. A slice can overrun by one operator, and a job may wait for one that began before.
_MOST_FOR_A_JOB, _SHORTEST_SLICE, _IDLE_SLICE = 0.12, 0.03, 0.04
_LOOK_EVERY = 0.1


class BackgroundCompiles:
    """Use it on the thread that runs the host's jobs, or while none runs."""

    def __init__(self, queue: CompileQueue, status: Status) -> None:
        self._queue, self._status = queue, status
        self._made_room = False
        self._fitting = -1.0  # the largest step of this run that has had room beside a worker
        self._paused: tuple[Job, Sliced] | None = None
        self._giving = threading.Lock()
        self._earned = self._spent = 0.0  # by runs, and in this job
        self._counted_until: float | None = None  # None between runs
        self._watcher: threading.Thread | None = None

    @property
    def pending(self) -> bool:
        return bool(self._queue.pending) or self._is_paused

    def before_step(self, host: Host) -> None:
        self._queue.keep_warm()
        self._counted_until = self._counted_until or time.monotonic()
        # Asking the driver can take milliseconds while another process uses it.
        if host.memory.step_bytes > self._fitting and self._queue.running_on(host.device):
            if host.memory.step_fits():
                self._fitting = host.memory.step_bytes
            else:
                self.give_way(host.device)

    def after_step(self, host: Host, *, low_memory: bool = False) -> None:
        if not self.pending:
            self._counted_until = None
            return
        host.jobs.run_when_idle(self)
        if low_memory:
            self.give_way(host.device)
        else:
            self._share_vram(host, idle=False)
        if self._is_paused or self._next_job(in_run=True):
            self._trace_in_run(host.device)

    def after_run(self, host: Host) -> None:
        self._queue.rest()
        self._queue.keep_warm()
        self._counted_until, self._fitting = None, -1.0
        if self.pending and not host.jobs.run_when_idle(self):
            self.begin_job()
            self._share_vram(host, idle=True)
            self._watch_for_idle_time()

    def begin_job(self) -> None:
        self._spent, self._made_room = 0.0, False

    def catch_up(self) -> bool:
        """For a moment, while no job has been asked for. True if it could go on at once."""
        for host in {job.host.device: job.host for job in self._queue.jobs}.values():
            self._share_vram(host, idle=True)
        return self._give(until(time.monotonic() + _IDLE_SLICE), in_run=False)

    def give_way(self, device: torch.device) -> None:
        """Ends the workers that have the GPU, unless a run waits. Their jobs start again later."""
        self._queue.allow(device, 0)

    def _share_vram(self, host: Host, *, idle: bool) -> None:
        """Lets as many workers have the GPU as it has VRAM for, and one if weights can stream."""
        waiting, running = self._queue.needing(host.device), self._queue.running_on(host.device)
        compiles = sum(not job.optional for job in waiting)
        most = compiles or min(len(waiting), 1)  # timings would disturb each other
        if running >= most:
            return
        memory = host.memory
        if idle and not running and not self._made_room:
            memory.make_room_for_compiler()
        self._made_room = idle  # once for each pause, since it costs the host some weights
        count = memory.compilers_that_fit(running, idle=idle)
        if not count and not idle:
            count = int(memory.squeeze_in_compiler(max(job.vram for job in waiting)))
        self._queue.allow(host.device, min(count, most))
        if not count:
            what = "compiling" if compiles else "the search for faster attention"
            self._status.say_once(f"{what} waits until VRAM is spare.", logging.INFO)

    def _trace_in_run(self, device: torch.device) -> None:
        """While the GPU works off the step's kernels, this thread would only wait for it."""
        began = time.monotonic()
        earned = self._earned + _SHARE * (began - (self._counted_until or began))
        self._earned = min(earned, _MOST_FOR_A_JOB)
        paid = min(self._earned, _MOST_FOR_A_JOB - self._spent)
        is_behind, free_until = _backlog_check(device), began

        def may_go_on() -> bool:
            nonlocal free_until
            now = time.monotonic()
            free_until = now if is_behind() else free_until
            return now == free_until or (paid >= _SHORTEST_SLICE and now < free_until + paid)

        if paid > 0 and may_go_on():
            self._give(may_go_on, in_run=True)
            cost = time.monotonic() - free_until
            self._earned, self._spent = self._earned - cost, self._spent + cost
        self._counted_until = time.monotonic()

    @property
    def _is_paused(self) -> bool:
        return (paused := self._paused) is not None and not paused[1].done

    def _next_job(self, *, in_run: bool) -> Job | None:
        untraced = (job for job in self._queue.jobs if job.state is JobState.UNTRACED)
        return next((job for job in untraced if _has_its_turn(job, in_run)), None)

    def _give(self, may_go_on: Callable[[], bool], *, in_run: bool, hold: bool = False) -> bool:
        """False if there was nothing to trace."""
        if not self._giving.acquire(blocking=False):
            return False
        try:
            if not self._is_paused and (job := self._next_job(in_run=in_run)):
                self._paused = job, Sliced("warmstart-trace", partial(self._queue.prepare, job))
            if self._paused is None:
                return False
            job, trace = self._paused
            if trace.done or not _has_its_turn(job, in_run):
                return False
            with other_threads_held(trace) if hold else nullcontext():
                trace.give(may_go_on)
            return True
        finally:
            self._paused = self._paused if self._is_paused else None
            self._giving.release()

    def _watch_for_idle_time(self) -> None:
        if self._watcher is None or not self._watcher.is_alive():
            self._watcher = threading.Thread(target=self._watch, name="warmstart-idle", daemon=True)
            with suppress(RuntimeError):  # without a thread to spare, runs do it all
                self._watcher.start()

    def _watch(self) -> None:
        """For a host that tells of no pauses. A program is idle while all its threads wait."""
        while self.pending and threading.main_thread().is_alive():
            wanted = self._is_paused or self._next_job(in_run=False)
            gave = False
            if wanted and self._counted_until is None and other_threads_wait():
                with suppress(ThreadBusy):
                    gave = self._give(
                        until(time.monotonic() + _IDLE_SLICE), in_run=False, hold=True
                    )
            time.sleep(_LOOK_EVERY / 20 if gave else _LOOK_EVERY)


def _has_its_turn(job: Job, in_run: bool) -> bool:
    """A run is the last word: a trace that cannot go on there is dropped, and ordered anew."""
    check = job.can_go_on
    job.waits_for_run = not (in_run or job.cancelled or check is None or check())
    return not job.waits_for_run


def _backlog_check(device: torch.device) -> Callable[[], bool]:
    """It tells any thread whether the device has yet to finish what this one has launched."""
    if device.type != "cuda":
        return bool
    launched = torch.cuda.current_stream(device).record_event()
    return lambda: not launched.query()
