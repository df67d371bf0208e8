"""The GPU as the driver sees it, and a second process that makes it look like a smaller one."""

import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import psutil
import pynvml

MIB, GIB = 2**20, 2**30
_HOLD = """
import sys, torch
torch.zeros(1, device="cuda")
size = torch.cuda.mem_get_info()[0] - int(sys.argv[1])
held = torch.empty(size, dtype=torch.uint8, device="cuda")
print("held", flush=True)
sys.stdin.read()
"""


def handle():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def describe():
    import torch

    return {
        "gpu": pynvml.nvmlDeviceGetName(handle()),
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "cores": psutil.cpu_count(),
        "torch": torch.__version__,
    }


@contextmanager
def turn(*, timed=True):
    """Lets benchmarks that name one file in CARD_LOCK share a card. Timed work has it alone."""
    if not (path := os.environ.get("CARD_LOCK")):
        yield
        return
    import fcntl

    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if timed else fcntl.LOCK_SH)
        yield


def used_by(server, *, children=True):
    """Bytes of VRAM that a server has, with its `children` or without."""
    process = psutil.Process(server.process.pid)
    ours = {it.pid for it in (process, *(process.children() if children else ()))}
    users = pynvml.nvmlDeviceGetComputeRunningProcesses(handle())
    return sum(user.usedGpuMemory or 0 for user in users if user.pid in ours)


@contextmanager
def peak_of(server, *, children=True):
    """Yields a list with the highest `used_by` so far, which is read every 20 ms."""
    peak, done = [0], threading.Event()

    def look():
        while not done.wait(0.02):
            peak[0] = max(peak[0], used_by(server, children=children))

    (thread := threading.Thread(target=look)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


@contextmanager
def busy_time():
    """Yields a list with the seconds in which any kernel ran, by the driver's count.

    That comes in steps of about 0.2 s, so the card must be idle for as long before and after.
    """
    busy, done, card = [0.0], threading.Event(), handle()

    def look():
        last = time.perf_counter()
        while not done.wait(0.01):
            share, now = pynvml.nvmlDeviceGetUtilizationRates(card).gpu / 100, time.perf_counter()
            busy[0], last = busy[0] + share * (now - last), now

    (thread := threading.Thread(target=look)).start()
    try:
        yield busy
        time.sleep(0.2)
    finally:
        done.set()
        thread.join()


@contextmanager
def all_held_but(size):
    command = [sys.executable, "-c", _HOLD, str(int(size))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline().startswith(b"held")
            yield
        finally:
            holder.kill()
