"""Ranges of blocks are replayed in any model, and no replay hides what happens between blocks."""

import random
import weakref

import pytest
import torch
from torch import nn

from support import toys
from support.splitting import SplittingHost
from support.toys import Session, Stack, tokens
from warmstart.graphs import drafts
from warmstart.model.families import Family, Rewrite


@pytest.fixture
def device(device_with_graphs):
    return device_with_graphs


class Conditioned(toys.Block):
    def forward(self, x, prompt):
        return super().forward(x) + prompt


class Looping(Stack):
    """Before each block it calls `between`, which answers with the input, or None for a skip."""

    def forward(self, x, prompt, between=lambda *given: given[2]):
        x, prompt = x.clone(), prompt.clone()
        for number in range(len(self.blocks)):
            if (given := between(self, number, x, prompt)) is not None:
                x = self.blocks[number](given, prompt)
        return x * 1


def assert_right(step, reference, seed=0, between=(), own=()):
    device = next(reference.parameters()).device
    given = tokens(device=device, seed=seed), tokens(device=device, seed=seed + 100)
    result = step(*given, *between)
    with torch.inference_mode():
        torch.testing.assert_close(
            result, reference(*given, *(own or between)), atol=1e-3, rtol=1e-3
        )
    assert step.counted["eager_calls"] == 0 < step.counted["compiled_calls"]
    return step.counted["block_replays"]


@pytest.mark.parametrize(("block", "graphs"), [(Conditioned, 1), (toys.InPlace, 4)])
def test_blocks_share_a_graph_unless_they_write_to_inputs(quick_engine, device, block, graphs):
    model = Looping(block, depth=4).to(device)
    with Session(quick_engine, model) as step:
        assert [assert_right(step, model, seed) for seed in range(4)] == [0, 0, 4, 4]
    assert step.report.replay.startswith("by block") and step.report.graphs == graphs
    with Session(quick_engine, model) as step:
        assert assert_right(step, model) == 4
    assert step.report.graph_bytes > 0
    quick_engine.release(model)
    assert step.report.graphs == step.report.graph_bytes == 0


def test_compiled_code_is_replayed_around_a_hook(warm_engine, device):
    model, seen = Stack(depth=3).to(device), []
    model.blocks[1].register_forward_hook(lambda module, args, result: seen.append(1) or -result)
    with Session(warm_engine, model) as step:
        for seed, replayed in enumerate([0, 0, 3, 3]):
            x = tokens(device=device, seed=seed)
            torch.testing.assert_close(step(x), model(x), atol=1e-4, rtol=1e-4)
            assert step.counted["block_replays"] == replayed
    assert len(seen) == 2 * 4 and step.report.graphs == 2


def test_a_block_that_changes_between_two_steps_is_right_at_once_and_compiled_again(
    quick_engine, device
):
    model, given = Looping(Conditioned, depth=4).to(device), [tokens(device=device)] * 2
    with Session(quick_engine, model) as step:
        assert [assert_right(step, model) for _ in range(4)][-1] == 4
        model.blocks[2].strength = 0.5
        torch.testing.assert_close(step(*given), model(*given), atol=1e-3, rtol=1e-3)
        assert [assert_right(step, model) for _ in range(4)][-1] == 4


@pytest.mark.parametrize(("planned_steps", "first_replay"), [(6, 8), (8, 3)])
def test_a_short_run_gets_ranges_only_if_its_shape_comes_back(
    quick_engine, device, planned_steps, first_replay
):
    model, host = Looping(Conditioned).to(device), toys.ToyHost(device)
    host.jobs.planned_steps = planned_steps
    with Session(quick_engine, model, host=host) as step:
        assert next(n for n in range(1, 20) if assert_right(step, model)) == first_replay


def test_long_ranges_are_divided_and_use_the_same_memory(quick_engine, device, monkeypatch):
    monkeypatch.setattr(drafts, "_MOST_BYTES", tokens().nbytes)
    model = Looping(Conditioned, depth=12).to(device)
    with Session(quick_engine, model) as step:
        assert [assert_right(step, model) for _ in range(4)] == [0, 0, 12, 12]
    assert step.report.graphs == 6
    assert len(quick_engine._states[model].graphs.statics._outputs) <= 4


def scale_weight(model, number, x, prompt):
    model.blocks[number].down.weight.mul_(1.1)
    return x


def move_weight(model, number, x, prompt):
    last = model.blocks[-1].down
    with torch.inference_mode(False):
        last.weight.data = last.weight.clone().mul_(0.9)
    return x


def write_prompt(model, number, x, prompt):
    prompt[:, :2] += 1
    return x


def write_data(model, number, x, prompt):
    x.data[0] = 1
    return x


def write_all(model, number, x, prompt):
    torch._foreach_mul_([x], 0.5)
    return x


def write_prompt_in_a_list(model, number, x, prompt):
    torch._foreach_add_([prompt], 1)
    return x


MEDDLING = {
    "writes in place": lambda model, number, x, prompt: x.mul_(0.5),
    "writes through data": write_data,
    "writes as an optimiser": write_all,
    "makes a new tensor": lambda model, number, x, prompt: x * 0.5,
    "takes a view": lambda model, number, x, prompt: x.flatten().view_as(x),
    "takes the other input": lambda model, number, x, prompt: prompt + 0,
    "writes to the prompt": write_prompt,
    "writes to the prompt as an optimiser": write_prompt_in_a_list,
    "writes to a weight": scale_weight,
    "moves a later weight": move_weight,
    "skips": lambda *_: None,
    "calls another block": lambda model, number, x, prompt: model.blocks[0](x, prompt),
}


def at(places):
    return [lambda *given: MEDDLING[places[given[1]]](*given) if given[1] in places else given[2]]


@pytest.mark.parametrize("meddling", MEDDLING)
def test_a_change_between_blocks_counts_at_once_and_ends_the_range(quick_engine, device, meddling):
    model, reference = (Looping(Conditioned, depth=4).to(device) for _ in range(2))
    with Session(quick_engine, model) as step:
        assert [assert_right(step, reference) for _ in range(3)][-1] == 4
        if meddling == "moves a later weight":  # which makes a new plan, and so is done once
            assert_right(step, reference, 1, at({2: meddling}))
            meddling = "takes a view"
        replays = [assert_right(step, reference, seed, at({2: meddling})) for seed in range(5)]
    assert replays[-1] == step.counted["compiled_calls"]


@pytest.mark.parametrize("block", [Conditioned, toys.InPlace])
def test_random_changes_between_blocks_give_the_plain_result(quick_engine, device, block):
    chance, replays = random.Random(0), 0
    model, reference = (Looping(block, depth=5).to(device) for _ in range(2))
    kinds = [kind for kind in MEDDLING if "moves" not in kind]
    for _ in range(6):
        with Session(quick_engine, model) as step:
            for seed in range(8):
                if seed % 4 == 0:
                    places = {chance.randrange(5): chance.choice(kinds) for _ in range(2)}
                replays += assert_right(step, reference, seed, at(places))
    assert replays > 60


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:]])
def test_results_that_the_model_keeps_are_never_overwritten(quick_engine, device, view):
    model, ours, theirs = Looping(Conditioned, depth=3).to(device), [], []

    def keeping(kept):
        return [lambda model, number, x, prompt: kept.append(view(x)) or x]

    with Session(quick_engine, model) as step:
        replays = [assert_right(step, model, n, keeping(ours), keeping(theirs)) for n in range(7)]
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
    assert replays[-2:] == [3, 3]


def test_an_input_from_an_earlier_range_does_not_end_a_later_one(quick_engine, device):
    class Alternating(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.prompted = Stack().blocks, Stack(Conditioned).blocks

        def forward(self, x, prompt):
            for plain, prompted in zip(self.plain, self.prompted, strict=True):
                x = prompted(plain(x * 2), prompt)
            return x * 1

    model = Alternating().to(device)
    with Session(quick_engine, model) as step:
        assert [assert_right(step, model, seed) for seed in range(4)] == [0, 0, 4, 4]
    assert step.report.graphs == 3  # the first block's range ends where the prompt first comes


def test_a_patch_may_release_the_graphs_or_move_its_own_blocks_weights(engine, device):
    model, x = Stack(toys.Patched).to(device), tokens(device=device)
    alive, buffers = [], []

    def releasing(y):
        for shape in engine._states[model].graphs._shapes.values():
            buffers.extend(map(weakref.ref, shape.buffers.values()))
        engine.release(model)
        alive.append(all(buffer() for buffer in buffers))
        return -y

    def moving(y):
        down = model.blocks[1].down.weight
        with torch.inference_mode(False):
            old, down.data = down.data, down.clone()
        old.zero_()  # as whoever gets that memory next might
        return -y

    with Session(engine, model, host=SplittingHost(device)) as step:
        expected = model(x.clone(), torch.neg)
        for patch in (releasing, moving):
            for _ in range(4):
                step(x.clone(), torch.neg)
            assert step.counted["block_replays"] == 2
            calls = iter([torch.neg] * 2 + [patch] * 2)
            result = step(x.clone(), lambda y, calls=calls: next(calls)(y))
            torch.testing.assert_close(result, expected, atol=1e-3, rtol=1e-3)
    assert buffers and alive == [True, True]


def test_a_rewrite_is_not_replayed_once_a_function_that_it_calls_is_replaced(
    engine, device, monkeypatch
):
    class Squashing(nn.Conv2d):
        def forward(self, x):
            return toys.activation(super().forward(x))

    host, x = toys.ToyHost(device), torch.randn(2, 8, 4, 4, device=device)
    host.code.packages |= {__name__}
    rewrite = Rewrite(lambda _: True, lambda ops, layer, x: toys.activation(ops.conv(layer, x)))
    model = nn.Sequential(Squashing(8, 8, 1)).requires_grad_(False).to(device)
    with Session(
        engine, model, host=host, family=Family("toy", (nn.Identity,), (rewrite,))
    ) as step:
        for function in (toys.activation, torch.tanh):
            monkeypatch.setattr(toys, "activation", function)
            for _ in range(4):
                torch.testing.assert_close(step(x), model(x), atol=1e-2, rtol=1e-2)
            assert step.report.replay.startswith("by block")
