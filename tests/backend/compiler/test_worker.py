"""The processes that compile: how many there are, and that none holds up or outlives its parent."""

import os
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from support.processes import is_gone, python, wait_until
from support.toys import ToyHost
from warmstart.compiler import worker
from warmstart.compiler.queue import CompileQueue, Job

GIB = 2**30


@pytest.mark.parametrize(("limit", "workers"), [(None, 6), ("max", 6), (32 * GIB, 2), (GIB, 1)])
def test_a_containers_limit_counts_but_its_file_cache_does_not(
    tmp_path, monkeypatch, limit, workers
):
    monkeypatch.setattr(worker, "cores", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    monkeypatch.setattr(worker, "_CGROUP", tmp_path)
    if limit is not None:
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        used = {"anon": 22, "file": 9, "shmem": 3, "anon_thp": 8}
        (tmp_path / "memory.stat").write_text("".join(f"{k} {n * GIB}\n" for k, n in used.items()))
    assert worker.most_workers() == workers


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the policy")
@pytest.mark.parametrize(
    ("low_priority", "card", "cores", "load", "is_idle"),
    [
        (True, "a card", 8, 2, True),
        (False, "a card", 8, 2, False),  # a sampler waits for it
        (True, "", 8, 2, False),  # a sampler on the CPU leaves no core
        (True, "a card", 2, 0, False),
        (True, "a card", 8, 8, False),
    ],
)
def test_worker_yields_its_core_at_once_unless_it_would_starve(
    monkeypatch, low_priority, card, cores, load, is_idle
):
    monkeypatch.setattr(worker, "_START", "import time; time.sleep(600)")
    monkeypatch.setattr(worker, "cores", lambda: cores)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(os, "getloadavg", lambda: (load,) * 3)
    started = worker.Worker(low_priority=low_priority, card=card)
    try:
        assert (os.sched_getscheduler(started.process.pid) == os.SCHED_IDLE) == is_idle
    finally:
        started.stop()


def test_large_task_for_a_worker_that_never_reads_holds_up_no_cancel(monkeypatch):
    monkeypatch.setattr(worker, "_START", "import time; time.sleep(600)")
    queue = CompileQueue()
    queue.submit(job := Job(ToyHost(torch.device("cpu")), None, print, task={"nodes": "x" * 2**24}))
    wait_until(lambda: job.started, seconds=60)
    (pid,) = queue.worker_pids
    queue.cancel()
    assert "cancelled" in str(job.result.exception(timeout=60)) and is_gone(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a frozen worker ends when it thaws")
def test_even_a_frozen_worker_ends_with_a_parent_that_is_killed():
    code = """
from warmstart.compiler.worker import Worker
worker = Worker(low_priority=True)
print(worker.process.pid, flush=True)
worker.process.wait()
"""
    with python(code) as parent:
        frozen = psutil.Process(int(parent.stdout.readline()))
        wait_until(lambda: frozen.num_threads() > 1)
        # Any process of its group in this session, or the stopped group would be sent a hang-up.
        with python("import time; time.sleep(60)", group=frozen.pid) as compiler:
            frozen.suspend()
            parent.kill()
            assert compiler.wait() == -signal.SIGKILL
    wait_until(lambda: is_gone(frozen.pid), seconds=10)
