"""Compiling that nobody waits for."""

import gc
import os
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support import toys
from support.processes import is_gone, wait_until
from support.toys import Session, Stack, ToyHost, tokens
from warmstart.base.status import IN_BACKGROUND
from warmstart.compiler import absent_gpu, background, worker
from warmstart.compiler.queue import CompileFailed, CompileQueue, Job, JobState
from warmstart.host.memory import Memory
from warmstart.model.families import Family, Rewrite
from warmstart.ops.channels_last import ChannelsLast
from warmstart.regions import builder
from warmstart.runtime.engine import Engine
from warmstart.torchutil import devices

CPU, GIB = torch.device("cpu"), 2**30
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")


class IdleHost(ToyHost):
    """Like ComfyUI, it has background compiles catch up between jobs. The tests do that for it."""

    def run_when_idle(self, work):
        return True


class LocalHost(IdleHost):
    """No worker may import its blocks, so they are traced in this process."""

    def __init__(self, device):
        super().__init__(device)
        self.code.packages = frozenset()


def run(engine, model, host=IdleHost, **settings):
    return Session(engine, model, host=host(CPU), background=True, **settings)


@pytest.fixture
def unserved(tmp_path):
    """An engine whose queue has no thread, so that nothing is compiled."""
    engine = Engine(tmp_path)
    engine.queue._serve = lambda: None
    return engine


def assert_eager(step, x=None):
    x = tokens() if x is None else x
    assert torch.equal(step(x), step.model(x))
    assert step.counted["compiled_calls"] == step.counted["kernel_calls"] == 0


def finish(engine):
    wait_until(lambda: catch_up(engine) or not engine.background.pending)


def catch_up(engine):
    while engine.background.catch_up():
        pass


def has_worker(engine):
    return sum(bool(job.started) for job in engine.queue.jobs)


def stop(engine):
    engine.queue.cancel()
    engine.queue._pool._warm_until = 0
    finish(engine)
    wait_until(lambda: not engine.queue.pending and not engine.queue.worker_pids)


@pytest.mark.parametrize("host", [IdleHost, LocalHost])
def test_first_run_leaves_no_weight_or_activation_behind(engine, host):
    model, x = Stack(), tokens()
    alive = [weakref.ref(thing) for thing in (model, model.blocks[0], x, *model.parameters())]
    with run(engine, model, host) as step:
        assert_eager(step, x)
        assert_eager(step, tokens(3, 9))
    assert engine.snapshot()["compiling"] == 1
    del model, x, step
    gc.collect()
    assert not any(reference() is not None for reference in alive)

    with run(engine, Stack(seed=1)) as step:
        assert_eager(step)
        finish(engine)
        with run(engine, Stack(seed=2)) as later:
            assert_close(later(tokens()), later.model(tokens()))
        assert (later.counted["compiled_calls"], later.counted["traces"]) == (2, 0)
        for x in (tokens(), tokens(4, 5)):  # the run that began without the code never switches
            assert_eager(step, x)


def test_convolutions_are_left_alone_until_the_first_region_has_its_code(unserved):
    class Mixed(Stack):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 2, 1).requires_grad_(False)

        def forward(self, x):
            return self.conv(super().forward(x)[None])

    rewrite = Rewrite(lambda layer: isinstance(layer, nn.Conv2d), ChannelsLast.conv)
    model, family = Mixed(), Family("mixed", (toys.Block,), (rewrite,))
    engine = unserved
    with run(engine, model, family=family) as step:
        step(tokens())
    with run(engine, model, family=family) as step:
        assert_eager(step)
    for job in engine.queue.jobs:  # without them, nothing better is coming
        engine.queue._end(job, CompileFailed("a test"))
    with run(engine, model, family=family) as step:
        assert_close(step(tokens()), model(tokens()))
    assert step.counted["kernel_calls"] == 1


def test_run_with_nothing_ready_stands_aside_but_notes_each_new_kind_of_step(tmp_path):
    class Counting(IdleHost):
        loans = 0

        def hold(self):
            self.loans += 1
            return nullcontext(0)

    engine, host = Engine(tmp_path), Counting(CPU)
    with Session(engine, Stack(), host=host, background=True) as step:
        for x in (tokens(), tokens(1, 6)) * 3:
            assert_eager(step, x)
            assert step.counted["eager_calls"] == 2
    assert host.loans == engine.queue.pending == 2
    stop(engine)


def test_trace_that_the_host_interrupts_is_done_again(engine):
    class Interrupting(IdleHost):
        interrupts = 1

        def cannot_be_traced(self, module_name):  # it is asked from inside the block
            self.interrupts -= 1
            if self.interrupts == 0:
                raise KeyboardInterrupt
            return False

    with pytest.raises(KeyboardInterrupt):
        with run(engine, Stack(), Interrupting) as step:
            step(tokens())
        finish(engine)
    finish(engine)
    with run(engine, Stack()) as step:
        assert_close(step(tokens()), step.model(tokens()))
    assert step.counted["compiled_calls"] == 2


def test_block_that_cannot_be_traced_says_so_in_the_next_run(engine):
    model = Stack(toys.Noisy)
    for reason in (IN_BACKGROUND, "it draws random numbers"):
        with run(engine, model) as step:
            step(tokens())
        finish(engine)
        assert next(iter(step.report.uncompiled)).startswith(reason)


@contextmanager
def other_precision():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def replaced(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        yield


@pytest.mark.parametrize(
    "change",
    [
        other_precision,
        partial(replaced, toys.Mixing, "forward", toys.Casting.forward),
        partial(replaced, toys, "GAIN", 2.0),
    ],
)
def test_what_holds_only_during_a_run_is_traced_during_one(unserved, monkeypatch, change):
    engine, model, x = unserved, Stack(toys.Mixing), tokens()
    monkeypatch.setattr(background, "_SHARE", 0)
    for _ in range(2):  # of a global, nothing is known until one trace has read it
        with change(), run(engine, model, LocalHost) as step:
            assert_eager(step, x)
        catch_up(engine)
    job = engine.queue.jobs[-1]
    assert job.state is JobState.UNTRACED and engine.queue.compiling == engine.queue.pending - 1
    monkeypatch.setattr(background, "_SHARE", 1e6)
    while job.state is JobState.UNTRACED:
        engine.background.begin_job()
        with change(), run(engine, model, LocalHost) as step:
            assert_eager(step, x)
        catch_up(engine)
    assert job.state is JobState.TRACED


def test_what_has_changed_for_good_is_traced_between_runs(unserved, monkeypatch):
    monkeypatch.setattr(background, "_SHARE", 0)
    for gain in (1.0, 2.0):
        monkeypatch.setattr(toys, "GAIN", gain)
        with run(unserved, Stack(), LocalHost) as step:
            assert_eager(step)
        catch_up(unserved)
    assert [job.state for job in unserved.queue.jobs] == [JobState.TRACED] * 2


@posix
@pytest.mark.parametrize(
    ("harm", "cause"), [("SIGKILL", "ended with status"), ("SIGSTOP", "no result")]
)
def test_worker_that_crashes_or_hangs_costs_only_the_speed(tmp_path, harm, cause):
    engine, model = Engine(tmp_path, CompileQueue(time_limit=1)), Stack()
    for _ in range(3):
        with run(engine, model, LocalHost) as step:
            assert_eager(step)
        catch_up(engine)
        wait_until(lambda: has_worker(engine))
        (pid,) = engine.queue.worker_pids
        os.kill(pid, getattr(signal, harm))
        wait_until(lambda: not engine.queue.pending)
        assert is_gone(pid) and any(cause in text for text in engine.snapshot()["messages"])
    with run(engine, model) as step:
        assert_close(step(tokens()), model(tokens()))
    assert cause in next(iter(step.report.uncompiled)) and not engine.queue.pending


@pytest.mark.parametrize(("cores", "gib", "workers"), [(16, 64, 3), (2, 64, 1), (16, 7, 2)])
def test_workers_are_as_many_as_cores_and_ram_allow(tmp_path, monkeypatch, cores, gib, workers):
    monkeypatch.setattr(worker, "cores", lambda: cores)
    monkeypatch.setattr(builder, "most_workers", lambda: 1)  # so it guesses nothing
    monkeypatch.setattr(worker, "_free_ram", lambda: gib * 2**30)
    engine = Engine(tmp_path)
    with run(engine, Stack()) as step:
        for scale in (0.1, 0.2, 0.3):
            step(tokens(), scale)
    wait_until(lambda: has_worker(engine) == workers)
    pids = engine.queue.worker_pids
    stop(engine)
    assert len(pids) == workers and all(map(is_gone, pids))


def test_job_for_a_gpu_waits_for_vram_and_gives_it_up():
    queue, gpu = CompileQueue(), torch.device("cuda", 0)
    waiting, marker = (Job(ToyHost(gpu), None, print, task={}) for _ in range(2))
    marker.cancelled = True
    queue.submit(waiting)
    queue.submit(marker)
    wait_until(marker.result.done)  # so the queue has been past the other
    assert not queue.worker_pids
    queue.allow(gpu, 1)
    wait_until(lambda: queue.running_on(gpu))
    (pid,) = queue.worker_pids
    queue.allow(gpu, 0)
    assert is_gone(pid) and queue.jobs == [waiting]
    queue.cancel()


def test_threads_may_call_one_model_or_several_at_once(warm_engine):
    models = [Stack(seed=seed) for seed in range(2)]
    calls = [(models[n % 2], tokens(2, 4 + n, seed=n)) for n in range(24)]
    expected = [model(x) for model, x in calls]

    def call(model, x):
        with Session(warm_engine, model, background=True) as step:
            return step(x)

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(call, *zip(*calls, strict=True))), expected)
    counters = warm_engine.snapshot()["counters"]
    assert (counters["compiled_calls"], counters["cache_loads"]) == (48, 1)
    assert not any("forward" in vars(block) for model in models for block in model.blocks)


@pytest.mark.parametrize(("first", "later"), [(2, 1), (1, 3)])
def test_code_for_the_other_kind_of_batch_is_ready_when_it_comes(engine, monkeypatch, first, later):
    monkeypatch.setattr(builder, "most_workers", lambda: 4)
    model = Stack()
    with run(engine, model) as step:
        assert_eager(step, tokens(first, 6))
    assert [job.guessed for job in engine.queue.jobs] == [False, True]
    if later == 3:  # it comes before its code does
        with run(engine, model) as step:
            assert_eager(step, tokens(later, 9))
        assert not any(job.guessed for job in engine.queue.jobs)
    finish(engine)
    with run(engine, model) as step:
        assert_close(step(tokens(later, 9)), model(tokens(later, 9)))
    assert step.counted["compiled_calls"] == engine.snapshot()["counters"]["compiles"] == 2


class FullCard(Memory):
    """All that a step leaves is filled with weights."""

    def __init__(self, weights):
        super().__init__(torch.device("cuda", 0))
        self.weights, self.unused, self.step_bytes = weights, 0.25 * GIB, 2 * GIB

    def free(self):
        return self.unused + 2 * GIB

    def evictable(self):
        return self.weights

    def evict(self, size):
        self.weights, self.unused = self.weights - size, self.unused + size


@pytest.mark.parametrize(("weights", "workers"), [(8 * GIB, 1), (0, 0)])
def test_task_that_needs_a_full_gpu_gets_room_from_weights_that_can_stream(
    unserved, monkeypatch, weights, workers
):
    host, queue = IdleHost(torch.device("cuda", 0)), unserved.queue
    memory = host.memory = FullCard(weights)
    monkeypatch.setattr(devices, "free_bytes", lambda device: memory.unused)
    monkeypatch.setattr(absent_gpu, "describe", lambda device: "a card")
    for vram in (GIB // 4, GIB // 4, 0):
        queue.submit(Job(host, None, print, task={}, vram=vram))
    for _ in range(2):
        unserved.background.before_step(host)
        unserved.background.after_step(host)
    assert queue._allowed == {host.device: workers}
    assert weights - memory.weights == 1.25 * GIB * workers
    assert [job.needs_gpu for job in queue.jobs] == [True, True, False]
    assert unserved.snapshot()["compiling"] == 1 + 2 * workers
