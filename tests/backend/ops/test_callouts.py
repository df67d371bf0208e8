"""A region that is split around other people's Python."""

import gc
import shutil
import weakref

import pytest
import torch

from support import toys
from support.splitting import SplittingHost
from support.toys import Session, Stack, tokens
from warmstart.model.families import Family
from warmstart.runtime.engine import Engine

MODEL = Stack(toys.Patched)


def session(engine):
    return Session(engine, MODEL, host=SplittingHost(torch.device("cpu")))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, queue):
    folder = tmp_path_factory.mktemp("split")
    with session(Engine(folder, queue)) as step:
        step(tokens(), torch.neg)
    assert step.counted["compiles"] == 1
    return folder


@pytest.fixture
def step(folder, tmp_path, queue):
    with session(Engine(shutil.copytree(folder, tmp_path / "store"), queue)) as step:
        yield step


def assert_like_eager(step, make_patch, *sizes):
    """Each side gets a patch of its own, and both patches must have seen the same."""
    ours, theirs = [], []
    result = step(tokens(*sizes), make_patch(ours))
    torch.testing.assert_close(result, MODEL(tokens(*sizes), make_patch(theirs)))
    torch.testing.assert_close(ours, theirs)


def keeping(seen):
    return lambda y: seen.append(y) or y * len(seen)


def test_patch_runs_once_a_call_and_may_keep_what_it_is_given(step):
    for sizes in ((2, 6), (3, 11)):
        assert_like_eager(step, keeping, *sizes)
        assert (step.counted["compiled_calls"], step.counted["traces"]) == (2, 0)


def test_patchs_results_are_freed_without_a_collection(step):
    results = []

    def patch(y):
        results.append(weakref.ref(result := y + 1))
        return result

    step(tokens(), torch.neg)
    gc.disable()
    try:
        step(tokens(), patch)
        assert [result() for result in results] == [None] * 4
    finally:
        gc.enable()


def test_patch_may_return_a_tensor_that_it_keeps(step):
    def constant(seen):
        seen.append(torch.arange(2 * 6 * 32 + 1.0)[1:].view(2, 32, 6).transpose(1, 2) / 400)
        return lambda y: seen[0]

    assert_like_eager(step, constant)
    assert step.counted["compiled_calls"] == 2


def test_patch_that_changes_a_shape_is_finished_eagerly_and_not_run_twice(step):
    def pooling(seen):
        return lambda y: seen.append(y) or (y.mean(1, keepdim=True) if len(seen) % 2 == 0 else y)

    assert_like_eager(step, pooling)
    assert step.report.uncompiled == {"the patch changes the shape or type of a tensor": 2}


def test_patchs_own_error_reaches_the_caller_once_and_spoils_no_code(step):
    calls = []

    def failing(y):
        calls.append(y)
        raise LookupError("the patch's own")

    with pytest.raises(LookupError, match="own"):
        step(tokens(), failing)
    assert len(calls) == 1
    with session(step.engine) as again:
        assert_like_eager(again, keeping)
    assert again.counted["compiled_calls"] == 2


def test_block_that_runs_out_of_memory_is_finished_eagerly(step):
    def short_once(seen):
        failures = [] if seen is theirs else [torch.OutOfMemoryError("out of memory")]

        def patch(y):
            if len(seen) == 1 and failures:
                raise failures.pop()
            return keeping(seen)(y)

        return patch

    ours, theirs = [], []
    result = step(tokens(), short_once(ours))
    torch.testing.assert_close((result, ours), (MODEL(tokens(), short_once(theirs)), theirs))
    assert (step.counted["compiled_calls"], step.counted["eager_calls"]) == (1, 1)


def test_blocks_are_replayed_in_pieces_around_a_patch(engine, device_with_graphs):
    device = device_with_graphs
    model, family = Stack(toys.PatchedTwice, depth=3).to(device), Family("toy", replayable=True)

    def pooling(seen):
        return lambda y: seen.append(y) or (y.mean(1, keepdim=True) if len(seen) == 4 else y)

    with Session(engine, model, host=SplittingHost(device), family=family) as step:
        for seed, make_patch in enumerate([keeping] * 4 + [pooling]):
            ours, theirs, x = [], [], tokens(device=device, seed=seed)
            result, expected = step(x, make_patch(ours)), model(x, make_patch(theirs))
            torch.testing.assert_close((result, ours), (expected, theirs), atol=1e-3, rtol=1e-3)
            assert step.counted["block_replays"] == [0, 0, 3, 3, 1][seed], engine.snapshot()
    assert step.report.graphs == 1
    engine.release(model)
    assert step.report.graphs == 0
