"""An attribute selects compiled code only if traced code may read it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support import toys
from support.toys import Session, Stack, tokens
from warmstart.regions import builder
from warmstart.runtime.engine import Engine


def traces_of(step, *args):
    """Runs a step, and expects eager's result from compiled code."""
    assert_close(step(tokens(), *args), step.model(tokens(), *args))
    assert (step.counted["compiled_calls"], step.counted["eager_calls"]) == (2, 0), step.report
    return step.counted["traces"]


class Dropping(toys.Block):
    def __init__(self):
        super().__init__()
        self.dropout, self.unread = nn.Dropout().eval(), 0

    def forward(self, x):
        return self.dropout(super().forward(x))


def leave_things(model):
    """Other classes read two of these names, from themselves."""
    for number, block in enumerate(model.blocks):
        block.up.inplace, block.up.strength, block.unread = True, 3.0, f"block {number}"
        block.down.guide, block.down.helper = torch.ones(2), object()
    return model


def test_what_a_patch_left_behind_compiles_nothing_also_after_a_restart(quick_engine):
    with Session(quick_engine, Stack(Dropping)) as step:
        assert traces_of(step) == 1
        leave_things(step.model)
        assert traces_of(step) == 0
    with Session(quick_engine, leave_things(Stack(Dropping))) as step:
        assert traces_of(step) == step.counted["cache_loads"] == 0
    restarted = Engine(quick_engine.store.root, quick_engine.queue)
    with Session(restarted, leave_things(Stack(Dropping))) as step:
        assert (traces_of(step), step.counted["cache_loads"]) == (0, 1)


def test_what_no_code_reads_stays_out_of_the_store(quick_engine):
    with Session(quick_engine, leave_things(Stack(Dropping))) as step:
        assert traces_of(step) == 1
    (manifest,) = (path.read_text() for path in quick_engine.store.regions.glob("*.json"))
    assert "Dropping.strength" in manifest and "unread" not in manifest


def gain_of(layer):
    return layer.gain if hasattr(layer, "gain") else 1.0


def either(block, other):
    return (other if other is not None else block).gain if hasattr(other, "gain") else 1.0


READERS = {
    "by a function": lambda block: gain_of(block.up),
    "by a name in a variable": lambda block, name="gain": getattr(block.up, name, 1.0),
    "by a computed name": lambda block: getattr(block.up, "".join(["ga", "in"]), 1.0),
    "only whether it is there": lambda block: 1.0 + hasattr(block.up, "gain".lower()),
    "through vars": lambda block: vars(block.up).get("gain", 1.0),
    "through __dict__": lambda block: block.up.__dict__.get("gain", 1.0),
    "after a jump": lambda block: either(block, block.up),
}


@pytest.mark.parametrize("way", READERS)
def test_attribute_that_appears_changes_and_goes_takes_effect(quick_engine, way):
    class Reading(toys.Block):
        def forward(self, x, read=READERS[way]):
            return super().forward(x, read(self))

    with Session(quick_engine, Stack(Reading)) as step:
        assert traces_of(step) == 1
        for gain in (2.0, 3.0):
            step.model.blocks[1].up.gain = gain
            assert traces_of(step) == 1
        del step.model.blocks[1].up.gain
        assert traces_of(step) == 0
    with Session(Engine(quick_engine.store.root, quick_engine.queue), step.model) as step:
        step.model.blocks[0].up.gain = 3.0
        assert (traces_of(step), step.counted["cache_loads"]) == (0, 2)


class Sometimes(toys.Block):
    def forward(self, x, uses):
        if uses:
            return super().forward(x, self.gain)
        return super().forward(x)


def test_plan_outlasts_changes_that_no_code_reads_until_some_does(quick_engine):
    model = Stack(Sometimes)
    with Session(quick_engine, model) as step:
        traces_of(step, False)
        plan = step.run._plan
        for model.blocks[0].gain in (1.0, 2.0):
            model.blocks[1].gain = 3.0
            assert traces_of(step, False) == 0 and step.run._plan is plan
        for block in model.blocks:
            block.gain = 2.0
        for _ in range(2):
            assert_close(step(tokens(), True), model(tokens(), True))
        assert step.counted["compiled_calls"] == 2


def test_block_without_code_sees_a_change_that_the_plan_went_on_without(quick_engine, monkeypatch):
    model = Stack(Sometimes)
    for block in model.blocks:
        block.gain = 1.0
    with Session(quick_engine, model) as step:
        traces_of(step, False)
        monkeypatch.setattr(builder, "MAX_VARIANTS", 0)
        for model.blocks[0].gain in (2.0, 3.0, 4.0):
            assert_close(step(tokens(), True), model(tokens(), True))


def test_setting_that_keeps_changing_stops_compiling(quick_engine, monkeypatch):
    monkeypatch.setattr(builder, "MAX_VARIANTS", 2)
    with Session(quick_engine, Stack()) as step:
        for step.model.blocks[0].strength in (2.0, 3.0, 4.0, 5.0, 6.0):
            assert_close(step(tokens()), step.model(tokens()))
    assert ["keeps changing" in reason for reason in step.report.uncompiled] == [True]
    cause = quick_engine.snapshot()["compiles"][-1]["cause"]
    assert cause.startswith("built with Block.strength=") and cause.endswith("strength=4.0")
