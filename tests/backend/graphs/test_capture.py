"""What only a real capture can show. `test_cache` has the logic around it."""

import ctypes
import os
import queue
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

from support import CHECKOUT, toys
from support.simulated.graphs import session, warm_up
from support.toys import Session, Stack, ToyHost, tokens
from warmstart.graphs import capture
from warmstart.graphs import payoff as payoffs
from warmstart.graphs.payoff import Payoff
from warmstart.threads import garbage, hold
from warmstart.torchutil import devices

pytestmark = pytest.mark.gpu
INNER = "IN_PROCESS_OF_ITS_OWN" in os.environ
GPU = torch.device("cuda", 0)


def assert_context_is_healthy():
    assert not torch.cuda.is_current_stream_capturing()
    assert torch.cuda.get_sync_debug_mode() == 0
    assert torch.randn(1000, device=GPU).std().item() == pytest.approx(1, abs=0.2)
    before = torch.cuda.memory_allocated()
    torch.empty(2**26, device=GPU)
    torch.empty(1, device=GPU)
    torch.cuda.synchronize()
    assert torch.cuda.memory_allocated() < before + 2**26


def test_attention_is_replayed_on_new_inputs(engine):
    model = Stack(toys.Attending).to(GPU)
    with session(engine, model, disabled=()) as step:
        warm_up(step, tokens(device=GPU))
        x = tokens(device=GPU, seed=1)
        torch.testing.assert_close(step(x), model(x), atol=1e-4, rtol=1e-4)
    assert (step.report.compiled_blocks, step.counted["replays"]) == (2, 1)


def test_stored_kernels_are_not_tuned_again(engine, monkeypatch):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    monkeypatch.delattr(CachingAutotuner, "autotune_to_one_config")
    with session(engine, Stack().to(GPU), disabled=()) as step:
        step(tokens(8, 4096, device=GPU))
    assert step.counted["compiled_calls"] == 2, step.report


@torch.inference_mode()
def test_deleted_graph_returns_its_memory():
    model, x = Stack().to(GPU), tokens(4, 2**20, device=GPU)
    model(x)
    stream = capture.capture_stream(GPU)
    capture.return_graph_memory(GPU)
    free = torch.cuda.mem_get_info()[0]
    graph = capture.capture(lambda _: model(x).numel(), stream, None)[0]
    graph.replay()
    held = free - torch.cuda.mem_get_info()[0]
    del graph
    capture.return_graph_memory(GPU)
    assert held > x.nbytes
    assert free - torch.cuda.mem_get_info()[0] < held / 4


def test_graph_that_awaits_collection_does_not_void_the_next_capture():
    x, stream = torch.zeros(8, device=GPU), capture.capture_stream(GPU)
    cycle = capture.capture(lambda _: x.add_(1), stream, None)
    cycle.append(cycle)
    old, crowd, new = weakref.ref(cycle[0]), [], []

    def work(_):
        nonlocal cycle
        cycle = None
        temporary = [x + 2]
        temporary.append(temporary)
        new.append(weakref.ref(temporary[0]))
        crowd.extend([] for _ in range(200_000))  # enough to set off collections
        x.copy_(temporary[0])
        assert old() is not None

    (graph,) = capture.capture(work, stream, None)
    assert new[0]() is None
    graph.replay()
    assert x.tolist() == [2] * 8


def test_failed_capture_leaves_no_graph_for_the_collector():
    x, stream = torch.zeros(8, device=GPU), capture.capture_stream(GPU)
    (sibling,) = capture.capture(lambda _: x.add_(1), stream, None)
    kept = weakref.ref(sibling)  # by the same frame as the graphs that failed

    def work(_):
        x.add_(1)
        raise KeyError

    with garbage.paused():
        with suppress(KeyError):
            capture.capture(work, stream, sibling)
        del sibling
        assert kept() is None


def _synchronises(x):
    return x * x.abs().max().item()


def _copies_from_the_host(x):
    return x * torch.arange(toys.WIDTH).to(x)


def _runs_out_of_memory(x):
    doubled = x * 2
    if torch.cuda.is_current_stream_capturing():
        raise torch.OutOfMemoryError("CUDA out of memory")
    return doubled


def _voids_the_capture(x):
    doubled = x * 2
    ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()  # as dynamic VRAM does before an eviction
    return doubled + 1


def run_obstructed(engine, obstacle):
    class Obstructed(nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = Stack()

        def forward(self, x):
            return obstacle(self.stack(x))

    model, x, host = Obstructed().to(GPU), tokens(device=GPU), ToyHost(GPU)
    host.code.packages = {"support", __name__.partition(".")[0]}
    host.code.is_plumbing = lambda _, function: function == obstacle.__name__  # so it gets to fail
    with session(engine, model, host) as step:
        for _ in range(4):
            torch.testing.assert_close(step(x), model(x))
    assert engine.snapshot()["counters"]["captures"] == 0
    failures = [m for m in engine.snapshot()["messages"] if "the capture failed" in m]
    assert ["can change unnoticed" in message for message in failures] == [False]
    assert_context_is_healthy()


@pytest.mark.parametrize("obstacle", [_synchronises, _copies_from_the_host, _runs_out_of_memory])
def test_failed_capture_costs_only_that_graph(engine, obstacle):
    run_obstructed(engine, obstacle)
    with session(engine, Stack().to(GPU)) as step:
        warm_up(step, tokens(device=GPU))


def test_capture_that_a_guard_stops_halfway_costs_only_that_graph(engine):
    class Timed(Stack):
        def forward(self, x):
            x = super().forward(x)
            return x * (time.time() > 0)

    model, x, host = Timed().to(GPU), tokens(device=GPU), ToyHost(GPU)
    host.code.packages = {"support", __name__.partition(".")[0]}
    with session(engine, model, host) as step:
        for _ in range(4):
            torch.testing.assert_close(step(x), model(x))
    assert "time.time, which can change unnoticed" in step.report.replay
    assert_context_is_healthy()


@pytest.mark.skipif(not INNER, reason="the test below runs it")
def test_discarded_capture(engine):
    x = tokens(device=GPU)
    run_obstructed(engine, _voids_the_capture)
    model = Stack().to(GPU)
    with session(engine, model) as step:
        for _ in range(3):
            torch.testing.assert_close(step(x), model(x))
    assert "Restart to try again" in step.report.replay
    assert_context_is_healthy()


def test_cancel_during_a_capture_passes_through(engine):
    class Cancelled(BaseException):
        pass

    class Cancelling(ToyHost):
        def check_cancelled(self):
            if torch.cuda.is_current_stream_capturing():
                raise Cancelled

    model, x = Stack().to(GPU), tokens(device=GPU)
    host = Cancelling(GPU)
    host.code.is_adapter = lambda name: name == __name__
    with session(engine, model, host) as step, pytest.raises(Cancelled):
        warm_up(step, x)
    assert_context_is_healthy()
    with session(engine, model) as step:
        warm_up(step, x)


class Lingering(ToyHost):
    """Its captures last long enough for another thread to try all its work."""

    def is_adapter(self, module_name):
        return module_name == __name__

    def check_cancelled(self):
        if torch.cuda.is_current_stream_capturing():
            time.sleep(0.02)


@pytest.fixture
def untimed(monkeypatch):
    """The other thread decides how long things take."""
    monkeypatch.setattr(payoffs, "judge", lambda *_: Payoff.NOW)
    monkeypatch.setattr(hold, "_PATIENCE", 5.0)


def step_until_replayed(step, x, expected):
    for _ in range(3):
        torch.testing.assert_close(step(x), expected)
    assert step.report.replay == "on"


def test_other_threads_cuda_work_is_right_during_captures(engine, untimed):
    model, side, done = Stack().to(GPU), torch.cuda.Stream(GPU), threading.Event()
    inputs = [tokens(2, length, device=GPU) for length in (5, 6, 7, 8)]
    expected = [model(x) for x in inputs]

    def work():
        torch.cuda.manual_seed(1)
        noise = torch.randn(64, device=GPU).tolist()
        ones = torch.ones(64, 64).to(GPU)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            total = (ones @ ones).sum().item()
        torch.empty(2**24, device=GPU)
        torch.cuda.empty_cache()
        return noise, total

    def loop():
        results = []
        while not done.is_set():
            results.append(work())
        return results

    with ThreadPoolExecutor(1) as pool, session(engine, model, Lingering(GPU)) as step:
        alone = pool.submit(work).result()
        looping = pool.submit(loop)
        try:
            for x, result in zip(inputs, expected, strict=True):
                step_until_replayed(step, x, result)
        finally:
            done.set()
    assert looping.result() and all(result == alone for result in looping.result())
    assert alone[1] == 64**3
    assert engine.snapshot()["counters"]["captures"] == len(inputs)
    assert_context_is_healthy()


def test_two_samplers_capture_at_once(engine, untimed):
    models, together = [Stack(seed=seed).to(GPU) for seed in (0, 1)], threading.Barrier(2)

    def sample(model):
        inputs = [tokens(2, length, device=GPU) for length in (5, 6, 7)]
        expected = [model(x) for x in inputs]
        together.wait(60)
        with session(engine, model, Lingering(GPU)) as step:
            for x, result in zip(inputs, expected, strict=True):
                step_until_replayed(step, x, result)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(sample, models))
    assert engine.snapshot()["counters"]["captures"] == 6
    assert_context_is_healthy()


def test_thread_that_cannot_be_held_puts_the_capture_off_until_the_next_run(engine):
    model, x, asked = Stack().to(GPU), tokens(device=GPU), queue.SimpleQueue()
    (thread := threading.Thread(target=asked.get, daemon=True)).start()  # unknown native code
    with session(engine, model) as step:
        for _ in range(3):
            torch.testing.assert_close(step(x), model(x))
    asked.put(None)
    thread.join()
    assert step.report.replay.startswith("off: another thread may be using the GPU")
    with session(engine, model) as step:
        warm_up(step, x)


def test_python_stays_within_a_block_of_a_long_step(engine):
    class Slow(toys.Block):
        def forward(self, x):
            devices.stall(milliseconds=150)
            finished.append(torch.cuda.Event())
            finished[-1].record()
            unfinished.append(sum(not event.query() for event in finished))
            return x

    finished, unfinished = [], []
    with Session(engine, Stack(Slow, depth=6).to(GPU), disabled=("regions",)) as step:
        step(tokens(device=GPU))
    assert len(unfinished) == 6
    assert max(unfinished) <= 2  # the one that runs, and the one being launched


@pytest.mark.skipif(INNER, reason="this is the inner run")
@pytest.mark.parametrize(
    ("allocator", "selection"),
    [
        ("cudaMallocAsync", "not discarded"),
        ("cudaMallocAsync", "discarded"),  # alone, since nothing can capture afterwards
        ("native", "discarded"),
    ],
)
def test_in_a_process_of_its_own(allocator, selection):
    env = {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}", "IN_PROCESS_OF_ITS_OWN": "1"}
    files = [__file__, Path(__file__).with_name("test_cache.py"), "-m", "gpu"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *files, "-k", selection]
    inner = subprocess.run(
        command, cwd=CHECKOUT, env=os.environ | env, capture_output=True, text=True
    )
    assert inner.returncode == 0, inner.stdout[-6000:] + inner.stderr[-2000:]
