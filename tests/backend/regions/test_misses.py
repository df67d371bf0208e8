"""Runs that never compile, and what they say when the store's code does not fit."""

import pytest
import torch
from torch.testing import assert_close

from support import stores, toys
from support.toys import Session, Stack, tokens
from warmstart.base.errors import CacheMiss
from warmstart.torchutil import environment

CPU, NAME = torch.device("cpu"), "Block, float32, CPU"


def other_torch(patch, model):
    facts = environment.machine(CPU) | {"torch": "9.9"}
    patch.setattr(environment, "machine", lambda device: facts)


MISSES = {
    "torch": (other_torch, tokens(), f"built with torch {torch.__version__}, this is 9.9"),
    "global": (
        lambda patch, model: patch.setattr(toys, "GAIN", 4.0), tokens(),
        "support.toys:GAIN changed",
    ),
    "precision": (
        lambda patch, model: model.double(), tokens().double(),
        "the weights differ: built with torch.float32 cpu order [0] [32], this is torch.float64",
    ),
    "batch": (lambda patch, model: None, tokens(1, 6), "[2, 2, 2], this is torch.float32 cpu"),
    "setting": (
        lambda patch, model: [setattr(block, "strength", 3.0) for block in model.blocks], tokens(),
        "strength=3.0",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("change", "x", "difference"), MISSES.values(), ids=MISSES)
def test_miss_runs_eagerly_or_stops_and_says_what_differs(
    warm_engine, monkeypatch, change, x, difference
):
    model = Stack()
    change(monkeypatch, model)
    with Session(warm_engine, model, background=True, on_miss="eager") as step:
        assert torch.equal(step(x), model(x))
    (message,) = warm_engine.snapshot()["messages"]
    assert difference in message
    stopping = Session(warm_engine, model, background=True, on_miss="stop")
    with stopping as step, pytest.raises(CacheMiss) as stopped:
        step(x)
    assert difference in str(stopped.value)
    assert warm_engine.snapshot()["counters"]["traces"] == warm_engine.queue.pending == 0


def test_code_that_arrives_during_a_run_is_used_from_the_next_one(engine, warm_folder):
    model = Stack()
    with Session(engine, model, background=True, on_miss="eager") as step:
        step(tokens())
        assert "it has no Block at all" in next(iter(step.report.uncompiled))
        engine.store.root.symlink_to(warm_folder)
        step(tokens())
        assert step.counted["compiled_calls"] == 0
    with Session(engine, model, background=True, on_miss="stop") as step:
        assert_close(step(tokens()), model(tokens()))
    assert step.counted["compiled_calls"] == 2


def test_cache_is_loaded_by_name_once_and_ahead_of_the_run(warm_engine):
    stores.add(warm_engine.store, 0, GPU="Other card (compute 9.0)")
    assert warm_engine.caches.names() == ["BasicTransformerBlock, float16, Other card", NAME]
    for _ in range(2):
        assert warm_engine.caches.load(NAME, CPU, "") is None
    assert warm_engine.snapshot()["counters"]["cache_loads"] == 1
    with Session(warm_engine, Stack(), background=True, on_miss="stop") as step:
        assert_close(step(tokens()), step.model(tokens()))
    assert (step.counted["cache_loads"], step.counted["compiled_calls"]) == (0, 2)


def test_cache_that_is_absent_or_does_not_fit_says_why(warm_engine, monkeypatch):
    (path,) = warm_engine.store.regions.glob("*.json")
    for name in (str(path), path.stem, "*", ""):
        assert f"(it has: {NAME})" in warm_engine.caches.load(name, CPU, "")
    other_torch(monkeypatch, None)
    assert warm_engine.caches.load(NAME, CPU, "").endswith("this is 9.9)")
    assert warm_engine.snapshot()["counters"]["cache_loads"] == 0
