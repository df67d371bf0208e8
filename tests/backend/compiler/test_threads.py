"""Other threads go on working while we trace, and nobody waits for a thread that has died."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from support import toys
from support.processes import wait_until
from support.toys import Session, Stack, ToyHost, tokens
from warmstart.compiler import background, queue, serialize
from warmstart.compiler.queue import CompileQueue, Job
from warmstart.compiler.symbols import Symbols
from warmstart.runtime.engine import Engine
from warmstart.threads import garbage

CPU = torch.device("cpu")


class Pausing(ToyHost):
    """It runs `meanwhile` on another thread, from the middle of a block's trace."""

    def __init__(self, meanwhile=None):
        super().__init__(CPU)
        self.meanwhile, self.results = meanwhile, []

    def run_when_idle(self, work):
        return True

    def is_plumbing(self, module_name, function):
        if function == "activation" and self.meanwhile and not self.results:
            with ThreadPoolExecutor(1) as pool:
                self.results.append(pool.submit(self.meanwhile).result())
        return False


@pytest.fixture
def untraced(tmp_path, monkeypatch):
    """Leaves a job in a queue that no thread serves, so that nothing is compiled."""
    monkeypatch.setattr(background, "_SHARE", 0)

    def order(host, block=toys.Block):
        engine = Engine(tmp_path)
        engine.queue._serve = lambda: None
        with Session(engine, Stack(block), host=host, background=True) as step:
            step(tokens())
        return engine, *engine.queue.jobs

    return order


def test_threads_that_want_one_job_trace_it_once(untraced):
    engine, job = untraced(Pausing())
    together = threading.Barrier(4)

    def prepare(_):
        together.wait()
        engine.queue.prepare(job)
        return job.task

    with ThreadPoolExecutor(4) as pool:
        assert all(task and task["nodes"] for task in pool.map(prepare, range(4)))
    assert engine.snapshot()["counters"]["traces"] == 1


def test_traces_never_overlap(untraced):
    second_engine, second = untraced(Pausing())
    other = threading.Thread(target=second_engine.queue.prepare, args=(second,))

    def start_the_second():
        other.start()
        wait_until(lambda: sys._current_frames()[other.ident].f_code.co_name == "__enter__")
        other.join(0.2)
        return second_engine.snapshot()["counters"]["traces"]

    engine, first = untraced(host := Pausing(start_the_second))
    engine.queue.prepare(first)
    other.join()
    assert host.results == [0]
    assert first.task["nodes"] == second.task["nodes"]


def torchs_state():
    names = [name for name in sys.modules.copy() if name.partition(".")[0] in ("torch", "math")]
    owners = {name: sys.modules[name] for name in names}
    owners |= {kind.__name__: kind for kind in (nn.Module, nn.Linear, torch.Tensor)}
    return {(o, name): value for o in owners for name, value in vars(owners[o]).copy().items()}


def test_trace_leaves_torch_as_it_is(untraced):
    engine, job = untraced(Pausing())
    engine.queue.prepare(job)  # torch fills some of its globals at their first use
    engine, job = untraced(host := Pausing(torchs_state))
    before = torchs_state()
    engine.queue.prepare(job)
    (during,) = host.results
    changed = {name for (o, name), value in before.items() if during[o, name] is not value}
    assert changed <= {"DESCRIBER_NEXT_ID"}  # a serial number


def test_models_on_other_threads_are_right_during_a_trace_and_so_is_the_trace(
    untraced, warm_engine
):
    model, x = Stack(seed=3), tokens()
    compiled = torch.compile(nn.Linear(toys.WIDTH, 4).forward, backend="eager")
    expected = model(x), model(x), compiled(x)

    def run_models():
        with Session(warm_engine, model) as step:
            results = model(x), step(x), compiled(x)
        return results, step.counted["compiled_calls"]

    alone_engine, alone = untraced(Pausing())
    alone_engine.queue.prepare(alone)
    engine, job = untraced(host := Pausing(run_models))
    engine.queue.prepare(job)
    ((results, compiled_calls),) = host.results
    assert_close(results, expected)
    assert compiled_calls == 2
    assert job.task == alone.task


def test_trace_is_the_one_that_torch_would_make():
    def function(count, x):
        part = x[:, :count].transpose(0, 1).reshape(x.shape[0] * count, -1)
        unused = x.shape[1] * 7  # noqa: F841
        return [part.sin().mul_(x.numel()), x.tanh(), x.cos()]

    forms = {torch.ops.aten.sin.default: torch.exp}
    forms[torch.ops.aten.tanh.default] = lambda x: NotImplemented

    def nodes(trace):
        symbols = Symbols()
        x = symbols.tensor([symbols.size(3), symbols.size(9), 4], (0, 1, 2), torch.float32, CPU)
        graph = trace(symbols, [symbols.size(5), x]).graph
        return serialize.encode(graph), symbols.guards()

    ours = nodes(lambda symbols, inputs: symbols.trace(function, inputs, forms))
    assert ours == nodes(lambda _, inputs: make_fx(function, forms, "symbolic")(*inputs))
    assert "torch:ops.aten.exp.default" in [node["target"] for node in ours[0]]


def test_block_that_calls_torch_compile_runs_as_it_is(engine, monkeypatch):
    monkeypatch.setattr(toys, "activation", torch.compile(toys.activation, backend="eager"))
    with Session(engine, Stack()) as step:
        assert torch.equal(step(tokens()), step.model(tokens()))
    assert step.counted["eager_calls"] == 2
    assert "torch.compile" in str(engine.snapshot())


def test_collector_rests_until_the_last_thread_is_done():
    first, second = garbage.paused(), garbage.paused()
    with ThreadPoolExecutor(1) as pool:
        first.__enter__()
        pool.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert not gc.isenabled()
        pool.submit(second.__exit__, None, None, None).result()
    assert gc.isenabled()


def fail_once(monkeypatch, owner, name, error):
    def fail(*_, **__):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(owner, name, fail)


@pytest.mark.parametrize("error", [MemoryError(), SystemExit("enough")])
def test_sampler_goes_on_with_the_reason_if_the_queues_thread_fails(tmp_path, monkeypatch, error):
    engine = Engine(tmp_path)
    fail_once(monkeypatch, engine.queue._pool, "adjust", error)
    with Session(engine, Stack()) as step:
        assert torch.equal(step(tokens()), step.model(tokens()))
    assert "the compile queue stopped" in str(engine.snapshot())
    wait_until(lambda: not engine.queue.pending and not engine.queue.worker_pids)


def test_next_run_compiles_after_the_queues_thread_has_failed(engine, monkeypatch):
    fail_once(monkeypatch, queue.Worker, "start", SystemExit())
    for compiled_calls in (0, 2):
        with Session(engine, Stack()) as step:
            assert_close(step(tokens()), step.model(tokens()))
        assert step.counted["compiled_calls"] == compiled_calls


def test_job_ends_with_the_reason_if_no_thread_can_be_started(monkeypatch):
    queue, jobs = CompileQueue(), [Job(ToyHost(CPU), dict, print) for _ in range(2)]
    fail_once(monkeypatch, threading.Thread, "start", RuntimeError("can't start new thread"))
    queue.submit(jobs[0])
    assert "can't start new thread" in str(jobs[0].failure)
    assert jobs[0].failure.retryable
    jobs[1].cancelled = True
    queue.submit(jobs[1])
    assert "cancelled" in str(jobs[1].result.exception(timeout=60))
