"""A worker's trace counts only if it is the one that we would make. Ours survives its pauses."""

import importlib
import json
import sys
import time
from functools import partial

import einops
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import warmstart
from support import toys
from support import travelling_toys as travelling
from support.processes import wait_until
from support.seeded import pipelines
from support.toys import Session, Stack, ToyHost, tokens
from warmstart.base.errors import Unsupported
from warmstart.compiler import background
from warmstart.compiler.queue import Job, JobState
from warmstart.runtime.engine import Engine
from warmstart.threads import slices
from warmstart.threads.slices import Sliced
from warmstart.torchutil import environment

CPU = torch.device("cpu")


class IdleHost(ToyHost):
    def run_when_idle(self, work):
        return True


@pytest.fixture
def order(tmp_path, monkeypatch):
    """Gives the job of a block, in a queue that no thread serves."""
    monkeypatch.setattr(background, "_SHARE", 0)

    def order(model, *args, host=IdleHost):
        engine = Engine(tmp_path)
        engine.queue._serve = lambda: None
        with Session(engine, model, host=host(CPU), background=True) as step:
            step(tokens(), *args)
        return engine, *engine.queue.jobs

    return order


@pytest.fixture
def in_worker(queue, monkeypatch):
    """The task that comes of a job's trace in a real worker."""

    def in_worker(job):
        def take(asked, reply):
            queue._end(asked, reply)

        with monkeypatch.context() as patch:
            patch.setattr(queue, "_take_trace", take)
            queue.submit(asked := Job(job.host, None, print, remote=job.remote))
            reply = asked.result.result(timeout=300)
        if reply.error:
            raise Unsupported(reply.error)
        return job.remote.accept(reply.code)

    return in_worker


def here(engine, job):
    engine.queue.prepare(job)
    return json.loads(json.dumps(job.task))


def with_function(function):
    model = Stack(travelling.Applying)
    for block in model.blocks:
        block.function = function
    return model


def with_local_class():
    model = Stack()
    members = {"__module__": toys.__name__, "strength": property(travelling.three)}
    kind = type("Local", (toys.Block,), members)
    for block in model.blocks:
        del block.strength
        block.__class__ = kind
    return model


@pytest.mark.parametrize(
    "model",
    [
        partial(Stack, toys.Attending),
        partial(with_function, toys.activation),
        partial(with_function, partial(F.gelu, approximate="tanh")),
        lambda: with_function(travelling.scaling(3.0)),
        partial(Stack, travelling.Rearranging),
        with_local_class,
    ],
)
def test_worker_makes_the_trace_that_we_would(order, in_worker, model):
    engine, job = order(model())
    assert job.state is JobState.TRACING
    assert in_worker(job) == here(engine, job)


def test_worker_traces_the_blocks_of_diffusers(tmp_path, monkeypatch, in_worker):
    engine, pipe = Engine(tmp_path), pipelines.sd15()
    engine.queue._serve = engine.background._watch = lambda: None
    monkeypatch.setattr("warmstart.diffusers.process._make_engine", lambda: engine)
    pipelines.image(warmstart.compile(pipe, when="background"))
    assert in_worker(engine.queue.jobs[0])["nodes"]


def test_worker_takes_on_our_precision_flags(order, in_worker):
    for allowed in (True, False):
        torch.backends.cuda.matmul.allow_fp16_accumulation = allowed
        try:
            engine, job = order(Stack())
            assert in_worker(job) == here(engine, job)
        finally:
            torch.backends.cuda.matmul.allow_fp16_accumulation = False


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


@pytest.mark.parametrize(
    ("block", "owner", "name", "value", "told"),
    [
        (toys.Block, toys, "GAIN", 2.0, "GAIN"),
        (toys.Block, toys.SETTINGS, "offset", 1.0, "offset"),
        (toys.Block, toys, "activation", travelling.scaling(2.0), "activation"),
        (toys.Block, toys.activation, "__code__", (lambda x: x).__code__, "activation"),
        (toys.Block, F, "silu", F.relu, "silu"),
        (toys.Block, F, "linear", doubled(F.linear), "linear"),
        (toys.Casting, torch.Tensor, "tanh", torch.Tensor.sin, "Tensor"),
        (toys.Mixing, toys.Block, "forward", toys.Casting.forward, "Mixing"),
        (toys.Block, nn.Linear, "extra_repr", nn.Module.extra_repr, "Linear"),
        (travelling.Rearranging, einops.einops, "reduce", doubled(einops.reduce), "reduce"),
        (toys.Block, environment, "_engine_version", lambda: "older", "Warmstart engine"),
    ],
)
def test_what_only_this_process_has_changed_is_noticed(
    order, in_worker, monkeypatch, block, owner, name, value, told
):
    monkeypatch.setattr(owner, name, value)
    _, job = order(Stack(block))
    with pytest.raises(Unsupported, match=told):
        in_worker(job)


def test_function_that_a_block_holds_must_be_the_same_in_the_worker(order, in_worker, monkeypatch):
    _, job = order(with_function(travelling.shifted))
    in_worker(job)
    monkeypatch.setattr(travelling.shifted, "__defaults__", (4.0,))
    _, job = order(with_function(travelling.shifted))
    with pytest.raises(Unsupported, match="shifted"):
        in_worker(job)


def test_source_that_changed_on_disk_is_noticed(order, in_worker, monkeypatch):
    _, job = order(Stack())
    monkeypatch.setattr("warmstart.guards.provenance.source_digest", lambda file: "older")
    with pytest.raises(Unsupported, match=r"the source of support\.toys changed"):
        in_worker(job)


class Own(toys.Block):
    """Importing a script's or a pack's module could do anything."""


def test_other_peoples_code_stays_in_this_process(order):
    engine, job = order(Stack(Own))
    assert job.state is JobState.UNTRACED
    assert any("takes longer to compile" in text for text in engine.snapshot()["messages"])


def test_sending_a_block_changes_none_of_its_classes(order):
    before = [dict(vars(kind)) for kind in (toys.Block, nn.Linear, toys.Knob)]
    order(Stack(toys.ReadsObject))
    assert before == [dict(vars(kind)) for kind in (toys.Block, nn.Linear, toys.Knob)]


def test_block_that_a_worker_gets_wrong_is_traced_here_and_compiled(engine, monkeypatch):
    monkeypatch.setattr(toys, "GAIN", 2.0)
    model = Stack()
    with Session(engine, model, background=True) as step:
        step(tokens())
    wait_until(lambda: not engine.snapshot()["compiling"])  # this host tells of no idle time
    with Session(engine, model, background=True) as step:
        torch.testing.assert_close(step(tokens()), model(tokens()))
    assert step.counted["compiled_calls"] == 2 and engine.snapshot()["counters"]["traces"] == 1


def slices_of(engine, job):
    """Pauses at every operator."""
    work = Sliced("test", partial(engine.queue.prepare, job))
    while not work.done:
        work.give(bool)
        yield


def test_trace_in_slices_is_the_same_and_jobs_between_them_are_right(order):
    model, x = Stack(toys.Attending), tokens()
    expected, (engine, job), pauses = model(x), order(model), 0
    for _ in slices_of(engine, job):
        pauses += 1
        assert torch.equal(model(x), expected)
    assert pauses > 10 and json.loads(json.dumps(job.task)) == here(*order(model))


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(toys, "activation", F.relu), (toys.Block, "forward", toys.Casting.forward)],
)
def test_trace_is_dropped_if_a_job_changes_what_it_has_read(order, monkeypatch, owner, name, value):
    engine, job = order(Stack())
    for count, _ in enumerate(slices_of(engine, job)):
        if count == 6:
            monkeypatch.setattr(owner, name, value)
    assert job.task is None and job.failure.retryable


def test_cancel_does_not_cut_an_import_short(order, tmp_path, monkeypatch):
    (tmp_path / "imported_by_a_trace.py").write_text("import os\nos.getenv('A')\nWHOLE = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    importing = lambda *_: importlib.import_module("imported_by_a_trace")  # noqa: E731
    monkeypatch.setattr("warmstart.compiler.tracing.trace.fuse", importing)
    engine, job = order(Stack())
    for _ in slices_of(engine, job):
        job.cancelled |= "imported_by_a_trace" in sys.modules
    assert "cancelled" in str(job.failure) and sys.modules.pop("imported_by_a_trace").WHOLE


def test_what_a_job_writes_during_a_pause_is_not_taken_back(order, monkeypatch):
    monkeypatch.setattr(travelling, "NOTES", [])
    engine, job = order(Stack(travelling.Consulting))
    for count, _ in enumerate(slices_of(engine, job)):
        if count == 6:
            travelling.NOTES.append(1.0)
    assert travelling.NOTES == [1.0] and job.failure.retryable


def test_no_job_sees_what_a_paused_trace_wrote(order, monkeypatch):
    engine, job = order(Stack(toys.Collecting))
    monkeypatch.setattr(toys, "SEEN", [])
    for _ in slices_of(engine, job):
        assert toys.SEEN == []
    assert "changes the global support.toys:SEEN" in str(job.failure)


class Clock:
    """Each operator of a trace takes 30 ms by it."""

    def __init__(self, monkeypatch):
        self.now = 1.0
        monkeypatch.setattr(background, "time", self)
        monkeypatch.setattr(slices, "pause_point", self._ticking(slices.pause_point))

    def monotonic(self):
        return self.now

    def _ticking(self, pause_point):
        def ticking(**settings):
            self.now += 0.03
            pause_point(**settings)

        return ticking


@pytest.mark.parametrize(("step_time", "steps"), [(0.05, 12), (0.1, 20), (60, 5)])
def test_busy_host_gets_its_trace_and_no_job_waits_long(order, monkeypatch, step_time, steps):
    engine, job = order(Stack(Own))
    monkeypatch.setattr(background, "_SHARE", 0.08)
    clock, waits = Clock(monkeypatch), []
    while job.state is JobState.UNTRACED:
        engine.background.begin_job()
        began = clock.now
        for _ in range(steps):
            engine.background.before_step(job.host)
            clock.now += step_time
            engine.background.after_step(job.host)
        engine.background.after_run(job.host)
        waits.append(clock.now - began - steps * step_time)
    assert job.state is JobState.TRACED and len(waits) > 1
    assert max(waits) < min(0.2, 0.15 * steps * step_time + 1e-6)


def test_time_in_which_the_gpu_is_busy_anyway_is_free(order, monkeypatch):
    engine, job = order(Stack(Own))
    monkeypatch.setattr(background, "_SHARE", 0.08)
    monkeypatch.setattr(background, "_backlog_check", lambda device: lambda: True)
    engine.background.before_step(job.host)
    time.sleep(0.001)
    engine.background.after_step(job.host)
    assert job.state is JobState.TRACED
