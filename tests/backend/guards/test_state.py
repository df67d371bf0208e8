"""State outside a block's tensors: each test changes one kind, and expects eager's result."""

import contextvars
import enum
import functools
import itertools
import json
import os
import random
import sys
import time
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from support import toys
from support.toys import Session, Stack, tokens
from warmstart.base.errors import drop_frames
from warmstart.guards.recorder import Recorder
from warmstart.threads import garbage

THIS = sys.modules[__name__]
TOKEN = "hf_not_a_real_token"
CONFIG = {"scale": 2.0, "token": TOKEN}
STRENGTH, VARIABLE = 2.0, contextvars.ContextVar("strength", default=2.0)
SOFT, HARD = object(), object()
CURRENT, COUNTER, OPTIONS = SOFT, itertools.count(2), SimpleNamespace(calls=0)


class Mode(enum.Enum):
    SOFT, HARD = 1, 2


@dataclass
class Settings:
    gain: float = 2.0


def scaled_by(function):
    """A model whose blocks multiply what they add by `function(block, *arguments)`."""

    class Scaled(toys.Block):
        def forward(self, x, *args):
            return super().forward(x, function(self, *args))

    return Stack(Scaled)


def follows(step, *args):
    """Runs a step, expects eager's result, and says how the blocks ran."""
    assert_close(step(tokens(), *args), step.model.forward(tokens(), *args))
    return "compiled" if step.counted["compiled_calls"] == 2 else " ".join(step.report.uncompiled)


class ByMode(toys.Block):
    def forward(self, x, mode):
        scale = getattr(THIS, "STRENGTH") * CONFIG["scale"]  # noqa: B009
        return super().forward(x, scale if mode is Mode.HARD else 1.0)


def test_enum_and_global_found_by_name_select_compiled_code(engine, monkeypatch):
    with Session(engine, Stack(ByMode)) as step:
        assert follows(step, Mode.SOFT) == follows(step, Mode.HARD) == "compiled"
        monkeypatch.setattr(THIS, "STRENGTH", 5.0)
        assert follows(step, Mode.HARD) == "compiled"
    assert engine.snapshot()["counters"]["compiles"] == 3


def test_no_value_of_a_global_and_no_text_is_stored_or_shown(quick_engine, monkeypatch):
    model = scaled_by(lambda block, key: CONFIG["scale"] * len(block.key + key))
    for block in model.blocks:
        block.key, block.keys = TOKEN, {"a": [TOKEN]}
    with Session(quick_engine, model) as step:
        assert follows(step, TOKEN) == "compiled"
        monkeypatch.setitem(CONFIG, "scale", 1.234567)
        assert follows(step, TOKEN) == "compiled"
    manifests = [path.read_text() for path in quick_engine.store.root.rglob("regions/*.json")]
    shown = json.dumps([*manifests, quick_engine.snapshot()])
    assert len(manifests) == 2
    assert "CONFIG changed" in shown
    assert TOKEN not in shown
    assert "1.234567" not in shown


@pytest.mark.parametrize(
    "test",
    [
        lambda block, given: given is SOFT,
        lambda block, given: [given][0] is SOFT,
        lambda block, given: block.mode is SOFT,
        lambda block, given: (lambda: block.mode)() is SOFT,
        lambda block, given: given is block.mode,
        lambda block, given: type(given) is object,
        lambda block, given: not callable(given),
    ],
)
def test_identity_or_type_of_an_unguarded_value_is_not_baked_in(quick_engine, test):
    model = scaled_by(lambda block, given: 1.0 + test(block, given))
    with Session(quick_engine, model) as step:
        for mode, given in ((HARD, Settings), (HARD, functools.cache(len)), (SOFT, SOFT)):
            for block in model.blocks:
                block.mode = mode
            assert "can change unnoticed" in follows(step, given)


def test_global_objects_that_look_alike_are_told_apart(quick_engine, monkeypatch):
    with Session(quick_engine, scaled_by(lambda _: 1.0 + (CURRENT is SOFT))) as step:
        assert follows(step) == "compiled"
        monkeypatch.setattr(THIS, "CURRENT", HARD)
        assert follows(step) == "compiled"


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda _: VARIABLE.get(), "VARIABLE"),
        (lambda _: float(os.environ.get("A_STRENGTH", "2")), "os.environ"),
        (lambda _: 1.0 + (time.time() > 0), "time.time"),
        (lambda _: float(os.path.exists(__file__)), "os.path.exists"),
        (lambda _: float(torch.get_num_threads()), "torch.get_num_threads"),
        (lambda _: 1.0 + (id(_) > 0), ":id"),
    ],
)
def test_state_that_no_guard_can_see_is_refused_by_name(quick_engine, read, name):
    with Session(quick_engine, scaled_by(read)) as step:
        assert f"{name}, which can change unnoticed" in follows(step)


def count_in_options(_):
    options = OPTIONS
    options.calls += 1
    return options.calls


def counter_in_a_closure():
    calls = 0

    def count(_):
        nonlocal calls
        calls += 1
        return calls

    return count


@pytest.mark.parametrize(
    "draw",
    [lambda _: next(COUNTER), lambda _: random.random(), count_in_options, lambda _: DRAW(_)],
)
def test_refused_trace_has_moved_no_state_on(quick_engine, monkeypatch, draw):
    results = []
    for run in (scaled_by(draw), Session(quick_engine, scaled_by(draw))):
        random.seed(0)
        fresh = {"COUNTER": itertools.count(2), "OPTIONS": SimpleNamespace(calls=0)}
        for name, value in (fresh | {"DRAW": counter_in_a_closure()}).items():
            monkeypatch.setattr(THIS, name, value)
        results.append([run(tokens()), run(tokens())])
    assert_close(results[1], results[0], rtol=0, atol=0)


DRAW = counter_in_a_closure()


def test_refused_trace_has_not_moved_on_a_closure_of_the_block_itself(quick_engine):
    plain, ours = (scaled_by(counter_in_a_closure()) for _ in range(2))
    with Session(quick_engine, ours) as step:
        for _ in range(2):
            assert torch.equal(step(tokens()), plain(tokens()))


def test_attribute_that_appears_later_is_noticed(quick_engine, monkeypatch):
    with Session(quick_engine, scaled_by(lambda _: getattr([OPTIONS][0], "gain", 1.0))) as step:
        assert follows(step) == "compiled"
        monkeypatch.setattr(OPTIONS, "gain", 3.0, raising=False)
        assert follows(step) == "compiled"


def test_change_that_the_code_cannot_see_compiles_nothing(quick_engine, monkeypatch):
    monkeypatch.setattr(THIS, "CURRENT", Settings())
    with Session(quick_engine, scaled_by(lambda _: [CURRENT][0].gain)) as step:
        assert follows(step) == "compiled"
        CURRENT.unrelated = time.time
        monkeypatch.setattr(torch, "load", lambda *_: None)
        assert follows(step) == "compiled"
    assert step.counted["traces"] == 0


def test_class_of_an_argument_is_guarded(quick_engine, monkeypatch):
    monkeypatch.setattr(Settings, "boost", 1.0, raising=False)
    with Session(quick_engine, scaled_by(lambda _, given: given.gain * given.boost)) as step:
        assert follows(step, Settings()) == "compiled"
        monkeypatch.setattr(Settings, "boost", 3.0)
        assert follows(step, Settings()) == "compiled"


def test_key_that_is_renamed_in_an_attribute_is_noticed(quick_engine):
    model = scaled_by(lambda block: block.gains.get("first", 1.0))
    model.blocks[0].gains = model.blocks[1].gains = gains = {"first": 2.0}
    with Session(quick_engine, model) as step:
        assert follows(step) == "compiled"
        gains["second"] = gains.pop("first")
        assert follows(step) == "compiled"


def test_note_on_a_tensor_is_not_lost(quick_engine):
    with Session(quick_engine, scaled_by(lambda _, other: getattr(other, "gain", 1.0))) as step:
        other = tokens(seed=1)
        assert follows(step, other) == "compiled"
        other.gain = 3.0
        assert "gain of a tensor" in follows(step, other)


class Usual(toys.Block):
    def __init__(self):
        super().__init__()
        self.norm, self.groups, self.act = nn.LayerNorm(toys.WIDTH), nn.GroupNorm(2, 6), nn.GELU()

    def forward(self, x):
        return x + self.down(self.act(self.up(self.groups(self.norm(x))))).sin()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((F, name) for name in ("linear", "layer_norm", "group_norm", "gelu")),
        *((torch, name) for name in ("layer_norm", "group_norm")),
        *((torch.Tensor, name) for name in ("sin", "__add__")),
        *((nn.Module, name) for name in ("__call__", "_call_impl")),
    ],
)
def test_replaced_function_of_torch_runs(quick_engine, monkeypatch, owner, name):
    original, inherited = getattr(owner, name), name not in vars(owner)
    patch = {"__name__": "a_pack", "original": original}
    exec("def patched(*args, **kwargs): return original(*args, **kwargs) * 0.5", patch)  # noqa: S102
    with Session(quick_engine, Stack(Usual)) as step:
        assert follows(step) == "compiled"
        with monkeypatch.context() as change:
            change.setattr(owner, name, patch["patched"])
            assert "other code was patched in" in follows(step)
        assert (name not in vars(owner)) == inherited
        assert follows(step) == "compiled"
    assert step.counted["traces"] == 0


def test_function_of_torch_that_is_replaced_by_another_is_compiled(quick_engine, monkeypatch):
    with Session(quick_engine, Stack(Usual)) as step:
        assert follows(step) == "compiled"
        monkeypatch.setattr(torch.Tensor, "sin", torch.Tensor.cos)
        assert follows(step) == "compiled"


class Halving(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 0.5 if func is F.gelu else result


class HalvingBelow(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 0.5 if func is torch.ops.aten.gelu.default else result


@pytest.mark.parametrize("mode", [Halving, HalvingBelow])
def test_mode_that_intercepts_torchs_functions_sees_them_all(quick_engine, mode):
    with Session(quick_engine, Stack(Usual)) as step:
        with torch.device("cpu"):
            assert follows(step) == "compiled"
        with mode():
            assert mode.__name__ in follows(step)


@pytest.mark.parametrize("last", [lambda x: x, lambda x: x.view(7), lambda x: x * time.time()])
def test_recording_keeps_no_tensor_and_no_model_however_it_ends(last):
    """A capture's tensor that outlives it aborts the process under cudaMallocAsync."""
    made, host = [], toys.ToyHost(torch.device("cpu"))
    host.code.is_plumbing = lambda _, function: function == "note"

    def note(value):
        made.append(weakref.ref(value))

    def step(model, x):
        x = model(x)
        note(x)
        last(x)

    with garbage.paused():
        recorder, model, failure = Recorder(host, [__name__.partition(".")[0]]), Stack(), None
        note(model)
        try:
            recorder.call(step, model, tokens())
        except Exception as error:
            drop_frames(failure := error)
        kept = recorder.provenance(), failure
        del model
        assert [weak() for weak in made] == [None, None], kept


def test_recording_lets_go_of_a_twin_as_soon_as_the_step_does():
    """Plain fp8 is widened for each call. A graph must not hold all of those copies at once."""
    host, alive = toys.ToyHost(torch.device("cpu")), []
    host.code.is_adapter = lambda name: name == __name__

    def one_call():
        layer = nn.Linear(toys.WIDTH, 4)
        layer.table = torch.ones(4)
        layer(torch.ones(toys.WIDTH))
        kept = [weakref.ref(tensor) for tensor in (layer.weight, layer.table)]
        del layer
        alive.extend(weak() for weak in kept)

    with garbage.paused():
        Recorder(host).call(one_call)
    assert alive == [None, None]


class WithDefault(toys.Block):
    def forward(self, x, cache=torch.zeros(0, 0)):  # noqa: B008
        is_half = torch.get_autocast_gpu_dtype() == torch.float16
        return super().forward(x, 1.0 + cache.size(0) + is_half)


def test_empty_default_and_the_type_for_autocast_do_not_keep_a_block_uncompiled(quick_engine):
    with Session(quick_engine, Stack(WithDefault)) as step:
        assert follows(step) == "compiled"
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        try:
            assert follows(step) == "compiled"
        finally:
            torch.set_autocast_dtype("cuda", torch.float16)


def test_order_of_an_ordered_dictionary_is_guarded(quick_engine, monkeypatch):
    monkeypatch.setattr(THIS, "CURRENT", OrderedDict(soft=2.0, hard=3.0))
    with Session(quick_engine, scaled_by(lambda _: next(iter(CURRENT.values())))) as step:
        assert follows(step) == "compiled"
        CURRENT.move_to_end("soft")
        assert follows(step) == "compiled"
