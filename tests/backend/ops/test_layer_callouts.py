"""A layer that other code has patched runs as it is, and the rest of its block compiled."""

from dataclasses import dataclass
from enum import Enum

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support import toys
from support.toys import WIDTH, Session, Stack, ToyHost, tokens
from warmstart.base.errors import NoCode
from warmstart.ops.layer_callouts import LayerCallout, require_a_gain
from warmstart.runtime.engine import Engine
from warmstart.torchutil.arguments import Hidden


class Side(Enum):
    LEFT = 1


@dataclass
class Gate:
    shift: torch.Tensor
    scale: torch.Tensor


class Mixer(nn.Module):
    """Takes and returns more than one tensor, and makes a size of its own."""

    def __init__(self):
        super().__init__()
        self.inner, self.heads = nn.Linear(WIDTH, WIDTH), 2

    def forward(self, x, count, *, gate, side, dtype, options):
        y = self.inner(x * gate.scale + gate.shift).to(dtype)
        return {"gate": Gate(y, torch.cat([y, y], 1)), "side": side, "nothing": None}


class Mixed(toys.Block):
    def __init__(self):
        super().__init__()
        self.mixer, self.unused = Mixer(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, options):
        self.unused(x + 1)
        gate = Gate(x.sin(), x.cos())
        mixed = self.mixer(
            x * 2, x.shape[1], gate=gate, side=Side.LEFT, dtype=x.dtype, options=options
        )["gate"]
        x = x + mixed.shift / self.mixer.heads + mixed.scale[:, 1::2]
        return super().forward(x, 2.0 if options["double"] else 1.0)


class HidingHost(ToyHost):
    def block_arguments(self, block, arguments, exchange):
        (x, options), _ = arguments
        hidden = {"secret": Hidden("the secret", options["secret"])}
        return (x, {"double": options["double"], **hidden}), {}

    def lend(self, slots):
        self.lent.update(slot.module for slot in slots)
        return type(self.weights).lend(self.weights, slots)


def options():
    return {"double": True, "secret": object(), "not for blocks": 3.0}


def patched(make_patch, layer="mixer"):
    """A model, and what its patches have seen."""
    model, seen = Stack(Mixed), []
    for block in model.blocks:
        make_patch(block, block.get_submodule(layer), seen)
    return model, seen


def assert_like_eager(engine, make_patch, layer="mixer", host=None):
    (ours, seen), (theirs, expected) = (patched(make_patch, layer) for _ in range(2))
    with Session(engine, ours, host=host or HidingHost(torch.device("cpu"))) as step:
        for sizes in ((2, 6), (3, 9)):
            results = [model(tokens(*sizes), options()) for model in (step, theirs)]
            assert_close(*results, atol=1e-3, rtol=1e-3)
    assert_close(seen, expected, atol=1e-3, rtol=1e-3)
    return step


def assert_compiled(step, callouts=2):
    counted = [step.counted[name] for name in ("compiled_calls", "eager_calls", "callouts")]
    assert counted == [2, 0, callouts], step.report.uncompiled


def guiding(strength):
    """As NAG does it: with settings that it leaves on the layer in each call."""

    def patch(block, layer, seen):
        def forward(x, count, **kwargs):
            layer.strength, layer.guide, layer.calls = strength, torch.ones(1), len(seen)
            seen.append(count * kwargs["options"]["not for blocks"])
            kwargs["options"]["secret"] = len(seen)
            return Mixer.forward(layer, x * strength * len(seen), count, **kwargs)

        layer.forward = forward

    return patch


def hooking(block, layer, seen):
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    layer.register_forward_hook(lambda *given: seen.append(len(seen)))


@pytest.fixture(scope="module")
def shared(tmp_path_factory, queue):
    """Real compiled code, for a block whose `mixer` is patched in any way."""
    return Engine(tmp_path_factory.mktemp("patched"), queue)


def traces(engine):
    return engine.snapshot()["counters"]["traces"]


def test_patch_runs_once_with_the_real_options_and_all_patches_share_one_compile(shared):
    for patch in (guiding(0.5), guiding(2.0), hooking):
        step = assert_like_eager(shared, patch)
        assert_compiled(step)
    assert traces(shared) == 1


def test_patched_layer_fetches_its_own_weights(shared):
    host = HidingHost(torch.device("cpu"))
    host.lent, host.weights.in_place = set(), lambda slots: None
    step = assert_like_eager(shared, hooking, host=host)
    assert_compiled(step)
    assert host.lent and host.lent.isdisjoint(step.model.blocks[0].mixer.modules())


def reshaping(block, layer, seen):
    def hook(_, args, result):
        seen.append(args[0])
        result["gate"].shift = result["gate"].shift.mean(1, keepdim=True)

    layer.register_forward_hook(hook)
    layer.inner.register_forward_hook(lambda _, args, result: seen.append(result))


def meddling(block, layer, seen):
    def hook(*_):
        seen.append(block.strength)
        block.strength = 3.0

    layer.register_forward_hook(hook)


def switching(block, layer, seen):
    def hook(_, args, kwargs, result):
        seen.append(kwargs["options"]["double"])
        kwargs["options"]["double"] = False

    layer.register_forward_hook(hook, with_kwargs=True)


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        (reshaping, "changes the shape or type of its result"),
        (meddling, "changes the rest of its block"),
        (switching, "changes the options of its block"),
    ],
)
def test_patch_that_compiled_code_cannot_follow_is_finished_eagerly_and_runs_once(
    quick_engine, patch, reason
):
    assert_like_eager(quick_engine, patch)
    assert any(reason in message for message in quick_engine.snapshot()["messages"])


def test_patchs_own_error_reaches_the_caller_once(shared):
    def failing(block, layer, seen):
        layer.register_forward_hook(lambda *_: seen.append(1) or {}["own"])

    model, seen = patched(failing)
    step = Session(shared, model, host=HidingHost(torch.device("cpu")))
    with step, pytest.raises(KeyError, match="own"):
        step(tokens(), options())
    assert seen == [1]


def test_patches_run_in_order_even_if_no_result_is_used_and_may_write_to_their_own_input(engine):
    def patch(block, layer, seen):
        block.unused.register_forward_hook(lambda *_: seen.append(0))
        block.up.register_forward_hook(lambda *_: seen.append(1))
        block.down.register_forward_pre_hook(lambda _, args: args[0].mul_(len(seen)))

    assert_compiled(assert_like_eager(engine, patch), callouts=6)


def test_write_to_an_input_that_the_block_uses_again_takes_effect(quick_engine):
    def patch(block, layer, seen):
        layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].mul_(2).clone()))

    step = assert_like_eager(quick_engine, patch, "up")
    assert ["writes to an input" in reason for reason in step.report.uncompiled] == [True]


class Reaching(toys.Block):
    """Goes around its layers' calls, as Flux does with its attention."""

    def __init__(self, by_weight=False):
        super().__init__()
        self.mixer, self.by_weight = Mixer(), by_weight

    def forward(self, x):
        x = x @ self.mixer.inner.weight if self.by_weight else self.mixer.inner(x)
        return x + self.down.forward(self.up(x))


@pytest.mark.parametrize("by_weight", [False, True])
def test_hook_that_the_block_goes_around_does_not_run(quick_engine, by_weight):
    model = Stack(lambda: Reaching(by_weight))
    for block in model.blocks:
        for layer in (block.mixer, block.down):
            layer.register_forward_hook(lambda *_: pytest.fail("it ran"))
        block.mixer.inner.register_forward_hook(lambda _, args, result: -result)
    with Session(quick_engine, model) as step:
        assert_close(step(tokens()), model(tokens()))
    assert step.counted["compiled_calls"] == (0 if by_weight else 2), step.report.uncompiled
    assert ("the weight of a patched layer" in str(step.report.uncompiled)) == by_weight


def test_parts_of_a_block_whose_forward_is_replaced_are_compiled(quick_engine):
    model = Stack(lambda: nn.Sequential(toys.Block(), nn.Tanh(), toys.Block()))
    model.blocks[0].forward = lambda x: model.blocks[0][2](model.blocks[0][0](x) * 2)
    with Session(quick_engine, model) as step:
        assert_close(step(tokens()), model(tokens()))
    assert (step.report.compiled_blocks, step.report.blocks) == (3, 4), step.report.uncompiled
    assert step.report.uncompiled == {"other code replaced forward of a Sequential": 1}


def test_small_block_with_a_patch_on_every_layer_is_left_to_eager_on_a_gpu():
    def require(layers, size, *shape):
        calls = [LayerCallout.of("a layer", nn.Identity(), None)] * layers
        require_a_gain(calls, size, [torch.empty(shape, device="meta")])

    require(2, 2 * 10**6, 1, 64, 320)
    require(10, 340 * 10**6, 1, 4096, 3072)  # Flux
    with pytest.raises(NoCode, match="patches 10 of its layers"):
        require(10, 35 * 10**6, 2, 1024, 1280)  # SDXL


BOOST = "boost"
LOOK_UPS = {
    "literal": lambda layer, given: given.get("boost", 1.0),
    "global": lambda layer, given: given.get(BOOST, 1.0),
    "attribute": lambda layer, given: given.get(layer.key, 1.0),
    "built inline": lambda layer, given: given.get(f"b{'o' * layer.weight.ndim}st", 1.0),
    "by its start": lambda layer, given: 1.0 + sum(name[:2] == "bo" for name in given),
    "counted": lambda layer, given: 1.0 + len(given),
}


@pytest.mark.parametrize("way", LOOK_UPS)
def test_option_that_a_patch_adds_reaches_the_code_that_looks_for_it(quick_engine, way):
    class Layer(nn.Linear):
        def forward(self, x, given, look_up=LOOK_UPS[way]):
            return super().forward(x) * look_up(self, given)

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Layer(WIDTH, WIDTH), Layer(WIDTH, WIDTH)
            self.second.key = BOOST if way == "attribute" else None
            self.first.key = self.second.key

        def forward(self, x, given):
            return self.second(self.first(x, given), given)

    model = Stack(Pair)
    model.blocks[0].first.register_forward_pre_hook(lambda _, args: args[1].update(boost=3.0))
    with Session(quick_engine, model) as step:
        assert_close(step(tokens(), {}), model(tokens(), {}))
    assert step.report.uncompiled == {"the patched layer first changes the options of its block": 1}
