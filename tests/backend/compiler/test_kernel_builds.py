"""A run that does not wait orders forms of kernels and timings, and goes on without them."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from support.processes import python, wait_until
from support.toys import ToyHost
from warmstart import kernels
from warmstart.base.errors import NoCode, Unsupported
from warmstart.base.options import SAME_BITS, Options
from warmstart.compiler.queue import Cancelled, CompileFailed
from warmstart.kernels.binaries import Binary, Form, Target
from warmstart.kernels.library import Library
from warmstart.ops import attention, tuning
from warmstart.ops.context import OperatorContext
from warmstart.ops.own_kernels import NotBuilt, RunKernels
from warmstart.runtime.engine import Engine

CPU, H100 = torch.device("cpu"), Target("cuda", 90, 32)
FORM = Form("some:kernel", ("i32",), (), 4, 3)

# A real worker builds for an H100. The driver is a stand-in that reads a launch's arguments.
BUILD_AND_LAUNCH = """
import contextlib, ctypes, time
from pathlib import Path
from unittest import mock
import torch
from support.toys import ToyHost
from warmstart.base.options import Options
from warmstart.kernels import reference
from warmstart.kernels.binaries import Target
from warmstart.kernels.library import Library
from warmstart.ops.own_kernels import RunKernels
from warmstart.runtime.engine import Engine
from warmstart.torchutil import devices

launches, x, cpu = [], torch.randn(1, 40, 96).half(), torch.device("cpu")
def launch(_, *settings):
    kinds = [ctypes.c_uint64] * 4 + [ctypes.c_int32] * 2 + [ctypes.c_uint64] * 2
    values = [kind.from_address(at).value for kind, at in zip(kinds, settings[-2], strict=True)]
    launches.append((settings[:7], values))
    return 0
library = mock.Mock(cuLaunchKernel=launch)
library.cuModuleLoadData.return_value = library.cuModuleGetFunction.return_value = 0
devices.driver, devices.context_of = lambda: library, contextlib.nullcontext
devices.current_stream = lambda _: 0

def run(engine):
    orders = engine.kernel_builds.for_run(ToyHost(cpu), Options(background=True))
    kept = Library(Target("cuda", 90, 32), engine.store.kernel_folder)
    return RunKernels(engine.kernels, kept, cpu, orders).or_references.residual_add

engine = Engine(Path(sys.argv[1]))
first, expected = run(engine), reference.residual_add(x, x, x[0, 0])
assert torch.equal(first(x, x, x[0, 0]), expected) and engine.queue.pending == 1
while engine.queue.pending:
    time.sleep(0.05)
assert torch.equal(first(x, x, x[0, 0]), expected) and not launches
restarted = Engine(engine.store.root)
out = run(restarted)(x, x, x[0, 0])
addresses = [x.data_ptr()] * 3 + [out.data_ptr()]
assert launches == [((4, 1, 1, 128, 1, 1, 0), [*addresses, 40, 96, 0, 0])], launches
assert library.cuModuleLoadData.call_args[0][1].startswith(b"\\x7fELF")
print(restarted.queue.pending, "warmstart.kernels.build" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton's compiler")
def test_worker_builds_a_form_for_the_next_run_and_for_a_restart(tmp_path):
    pytest.importorskip("triton")
    process = python(BUILD_AND_LAUNCH, tmp_path, env={"TRITON_INTERPRET": "0"})
    assert process.communicate()[0] == "0 False\n"


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """Its queue only collects jobs, which the test then ends."""
    jobs, library = [], Library(H100, None)
    engine = Engine(tmp_path)
    monkeypatch.setattr(engine.queue, "submit", jobs.append)
    monkeypatch.setattr(kernels, "forms_for", lambda _: [FORM])

    def orders(**options):
        return engine.kernel_builds.for_run(ToyHost(CPU), Options(background=True, **options))

    def run(**options):
        given = RunKernels(engine.kernels, library, CPU, orders(**options))
        return lambda: given.require(engine, None, None)

    def answer(reply):
        jobs[-1].result.set_result(jobs[-1].finish(json.dumps(reply).encode(), "", 0.0))

    return SimpleNamespace(**locals())


def assert_refused(require, kind=NotBuilt, reason=None):
    with pytest.raises(kind, match=reason):
        require()


def test_form_is_ordered_once_and_serves_only_runs_that_begin_after_it_has_come(shop):
    before, edition = [shop.run() for _ in range(3)], shop.orders().edition
    for require in before[:2]:
        assert_refused(require)
    shop.library.add(FORM, Binary("kernel", "iQQ", 32, 0, [], b""))
    shop.jobs[0].result.set_result(None)
    for require in before:
        assert_refused(require)
    shop.run()()
    assert len(shop.jobs) == 1 and shop.orders().edition != edition


def test_form_that_triton_cannot_build_is_not_ordered_again(shop):
    assert_refused(shop.run())
    shop.answer([{"problem": "no such type"}])
    assert_refused(shop.run(), Unsupported, "no such type")
    assert len(shop.jobs) == 1


def test_order_is_placed_again_after_any_cancel_and_after_two_crashes(shop):
    crash = CompileFailed("a crash", retryable=True)
    for failure in (*[Cancelled()] * 3, *[crash] * 3):
        assert_refused(shop.run())
        shop.jobs[-1].result.set_exception(failure)
    assert_refused(shop.run(), Unsupported, "a crash")
    assert len(shop.jobs) == 6


def test_nothing_is_ordered_after_a_cancel_or_by_a_run_that_never_compiles(shop):
    require = shop.run()
    shop.engine.queue.cancel()
    assert_refused(require)
    assert_refused(shop.run(on_miss="eager"), NoCode, "the store lacks")
    assert not shop.jobs


def test_run_waits_if_told_to_and_in_a_batch(shop, monkeypatch):
    assert shop.engine.kernel_builds.for_run(ToyHost(CPU), Options()) is None
    monkeypatch.setenv(SAME_BITS, "1")
    assert shop.orders() is None


def test_any_error_on_the_way_to_a_form_only_turns_the_kernels_off(shop, monkeypatch):
    monkeypatch.setattr(kernels, "forms_for", lambda _: {}["fp4"])
    assert_refused(shop.run(), Unsupported, "cannot be built")


def backend_for(engine, orders, size_is_new=False):
    heads = torch.empty(2, 8, 4096, 64, dtype=torch.float16, device="cpu")
    now = OperatorContext(engine.kernels, engine.tuner, Options(), orders=orders)
    now.size_is_new = size_is_new
    return attention.fastest(now, attention.Attention(heads, heads, heads)).name


def test_attention_is_stocks_until_its_timing_has_come_and_at_a_new_size(shop):
    engine, first = shop.engine, shop.orders()
    assert backend_for(engine, first, size_is_new=True) == "flash" and not shop.jobs
    assert backend_for(engine, first) == backend_for(engine, shop.orders()) == "flash"
    shop.answer(tuning.Answer("cudnn", {"flash": 2.0, "cudnn": 1.0}))
    assert backend_for(engine, first) == "flash"
    assert backend_for(engine, shop.orders(), size_is_new=True) == "flash"
    for later in (engine, Engine(engine.store.root)):
        assert backend_for(later, shop.orders()) == "cudnn"
    assert len(shop.jobs) == 1


def test_size_is_in_use_after_a_long_run_or_many_short_ones_and_stays_so(engine):
    uses = [engine.tuner.is_in_use(CPU, "a", 8) for _ in range(26)]
    assert uses == [False] * 24 + [True] * 2
    assert engine.tuner.is_in_use(CPU, "b", 20) and not engine.tuner.is_in_use(CPU, "c", 4)
    restarted = tuning.Tuner(engine.store)
    assert [restarted.is_in_use(CPU, size, 1) for size in "abc"] == [True, True, False]


@pytest.mark.gpu
def test_worker_times_attention_and_this_process_does_not(engine, monkeypatch):
    monkeypatch.delattr(tuning, "_microseconds")
    gpu, options = torch.device("cuda", 0), Options(background=True)
    q = torch.randn(2, 8, 4096, 64, dtype=torch.float16, device=gpu)

    def attend(keys):
        orders = engine.kernel_builds.for_run(ToyHost(gpu), options)
        with OperatorContext(engine.kernels, engine.tuner, options, orders=orders).active():
            return attention.attend(q, q[:, :, :keys], q[:, :, :keys], None, False, None)

    engine.queue.allow(gpu, 1)
    before = [attend(keys) for keys in (4096, 77)]
    wait_until(lambda: not engine.queue.pending)
    assert len(engine.tuner.choices) == 2
    for keys, expected in zip((4096, 77), before, strict=True):
        torch.testing.assert_close(attend(keys), expected, atol=2e-2, rtol=1e-2)
