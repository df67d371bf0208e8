"""Whatever goes wrong on the way to compiled code, the step gives its result."""

import gc
import weakref
from contextlib import nullcontext

import psutil
import pytest
import torch
from torch.testing import assert_close

from support import toys
from support.processes import wait_until
from support.toys import Session, Stack, ToyHost, tokens
from warmstart.compiler.queue import CompileQueue
from warmstart.model.families import Family
from warmstart.regions.variant import Variant
from warmstart.runtime.engine import Engine

CPU = torch.device("cpu")


class Cancelled(BaseException):
    pass


def assert_falls_back(step, reason):
    for _ in range(2):
        assert_close(step(tokens()), step.model(tokens()))
        assert step.counted["eager_calls"] == 2
    (message,) = step.engine.snapshot()["messages"]
    assert reason in message


def test_missing_cpp_compiler_is_named(engine, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with Session(engine, Stack()) as step:
        assert_falls_back(step, "no C++ compiler was found (no-such-compiler)")


def test_broken_compiler_costs_only_the_speed(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with Session(Engine(tmp_path), Stack()) as step:
        assert_falls_back(step, "compiling failed")


def test_killed_compile_process_costs_only_the_speed(tmp_path):
    class Killing(ToyHost):
        def check_cancelled(self):
            for pid in engine.queue.worker_pids:
                psutil.Process(pid).kill()

    engine = Engine(tmp_path)
    with Session(engine, Stack(), host=Killing(CPU)) as step:
        assert_falls_back(step, "the compiler ended with status")


def test_cancel_ends_the_compile_process_and_the_next_run_compiles(tmp_path):
    class Cancelling(ToyHost):
        def check_cancelled(self):
            for pid in engine.queue.worker_pids:
                workers.append(psutil.Process(pid))
                raise Cancelled

    engine, workers = Engine(tmp_path, CompileQueue()), []
    with Session(engine, Stack(), host=Cancelling(CPU)) as step, pytest.raises(Cancelled):
        step(tokens())
    wait_until(lambda: not workers[0].is_running())
    assert engine.snapshot()["counters"]["compiles"] == 0
    with Session(engine, Stack()) as step:
        step(tokens())
    assert (step.counted["compiles"], step.counted["compiled_calls"]) == (1, 2)
    wait_until(lambda: not engine.queue.worker_pids)


def test_cancelling_all_compiles_lets_a_waiting_run_go_on_uncompiled(tmp_path):
    class Cancelling(ToyHost):
        def show_progress(self, text):
            if text.startswith("Compiling"):
                (report,) = engine.snapshot()["models"]
                seen.append((report["compiles_finished"], report["compiles_total"]))
                assert engine.queue.cancel() == 1

    engine, model, seen = Engine(tmp_path), Stack(), []
    with Session(engine, model, host=Cancelling(CPU)) as step:
        assert_falls_back(step, "compiling was cancelled")
        step(tokens(1, 6))  # which needs other code
    assert (seen, step.counted["traces"], engine.queue.pending) == ([(0, 1)], 0, 0)


def test_status_says_whether_code_came_from_the_store(warm_engine):
    with Session(warm_engine, Stack()) as step:
        step(tokens())
        assert warm_engine.snapshot()["models"][0]["from_store"] is True
    (entry,) = warm_engine.listing()["entries"]
    assert entry["unusable"] is entry["damage"] is None


def test_out_of_memory_in_the_first_call_is_retried_in_the_next_run(warm_engine, monkeypatch):
    def exhaust(*_):
        return torch.empty(2**60, dtype=torch.uint8)

    with monkeypatch.context() as patch, Session(warm_engine, Stack()) as step:
        patch.setattr(Variant, "execute", exhaust)
        assert_falls_back(step, "out of memory")
    with Session(warm_engine, Stack()) as step:
        step(tokens())
    assert (step.counted["compiled_calls"], step.counted["compiles"]) == (2, 0)


def test_code_that_fails_after_its_first_call_is_given_up(warm_engine, monkeypatch):
    with Session(warm_engine, Stack()) as step:
        step(tokens())
        monkeypatch.setattr(Variant, "execute", lambda *_: 1 / 0)
        assert_falls_back(step, "its compiled code failed (ZeroDivisionError")


def test_job_with_wrong_input_does_not_spoil_the_next(engine):
    with Session(engine, Stack()) as step:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            step(torch.zeros(2, 6, 5))
        step(tokens())
    assert step.counted["compiled_calls"] == 2


def test_model_that_cannot_be_read_runs_as_it_is(engine):
    class Odd(list):
        def __iter__(self):
            raise TypeError("not today")

    model = Stack()
    model.blocks[0].odd = Odd()
    with Session(engine, model) as step:
        assert torch.equal(step(tokens()), model(tokens()))
    assert "could not be read (TypeError: not today)" in engine.snapshot()["messages"][0]


def test_block_that_cannot_be_copied_runs_as_it_is(engine):
    model = Stack()
    for block in model.blocks:
        block.libraries = [torch]
    with Session(engine, model) as step:
        assert_falls_back(step, "tracing failed (TypeError")


def test_pure_step_that_runs_out_of_memory_is_repeated_with_nothing_held(warm_engine):
    class Tight(ToyHost):
        held = False

        def hold(self):
            self.held = True
            return nullcontext(0)

        def check_cancelled(self):
            held, self.held = self.held, False
            if held:
                raise torch.OutOfMemoryError

    family = Family("toy", (toys.Block,), replayable=True)
    with Session(warm_engine, Stack(), host=Tight(CPU), family=family) as step:
        assert_close(step(tokens()), step.model(tokens()))
    assert step.counted["compiled_calls"] == 2
    assert "VRAM ran out" in warm_engine.snapshot()["messages"][0]


def test_background_compile_is_used_from_the_next_run_on(engine):
    model = Stack()
    with Session(engine, model, background=True) as step:
        assert torch.equal(step(tokens()), model(tokens()))
        wait_until(lambda: engine.queue.pending == 0)
        step(tokens())
        assert step.counted["compiled_calls"] == 0
    assert len(list(engine.store.root.rglob("*.bin"))) == 1
    with Session(engine, model, background=True) as step:
        assert_close(step(tokens(3, 7)), model(tokens(3, 7)))
    assert step.counted["compiled_calls"] == 2
    assert engine.snapshot()["counters"]["compiles"] == 1


def test_operator_of_another_package_compiles(engine):
    pytest.importorskip("comfy_kitchen")
    host = ToyHost(CPU)
    host.code.is_plumbing = lambda module, function: module.startswith("comfy_kitchen")
    arguments = tokens(), torch.randn(1, 1, 6, toys.WIDTH // 2, 2, 2)
    with Session(engine, Stack(toys.Rotating), host=host) as step:
        assert_close(step(*arguments), step.model(*arguments))
    assert step.counted["compiled_calls"] == 2


def test_engine_keeps_no_model_or_weight_alive(engine):
    model = Stack()
    alive = [weakref.ref(model), *map(weakref.ref, model.parameters())]
    with Session(engine, model) as step:
        step(tokens())
    assert step.counted["compiled_calls"] == 2
    del model, step
    gc.collect()
    assert not any(reference() is not None for reference in alive)
    assert engine.snapshot()["models"] == []
