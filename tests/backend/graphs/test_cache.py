"""When graphs are made, replayed and dropped: on a GPU, and with simulated graphs on a CPU."""

from contextlib import nullcontext

import pytest
import torch

from support import toys
from support.simulated.graphs import is_capturing, session, warm_up
from support.toys import Stack, ToyHost, tokens
from warmstart.graphs import cache
from warmstart.graphs import payoff as payoffs
from warmstart.graphs.payoff import Payoff


@pytest.fixture
def device(device_with_graphs):
    return device_with_graphs


def test_compiled_regions_replay_on_new_inputs(warm_engine, device):
    model, engine = Stack().to(device), warm_engine
    with session(engine, model, disabled=()) as step:
        warm_up(step, tokens(device=device))
        x = tokens(device=device, seed=1)
        torch.testing.assert_close(step(x), model(x), atol=1e-4, rtol=1e-4)
    assert step.report.compiled_blocks == 2


def test_a_result_survives_the_next_replay(engine, device):
    model = Stack().to(device)
    with session(engine, model) as step:
        first = warm_up(step, tokens(device=device))
        step(tokens(device=device, seed=1))
    torch.testing.assert_close(first, model(tokens(device=device)))


def test_graph_is_kept_for_the_next_run(engine, device):
    model, x = Stack().to(device), tokens(device=device)
    with session(engine, model) as step:
        warm_up(step, x)
    with session(engine, model) as step:
        step(x)
    assert step.counted["replays"] == 1


def move_weight(model, monkeypatch):
    model.blocks[0].up.weight.data = model.blocks[0].up.weight * 2


CHANGES = {
    "moved weight": move_weight,
    "attribute": lambda model, patch: setattr(model.blocks[1], "strength", 0.5),
    "global": lambda model, patch: patch.setattr(toys, "GAIN", 3.0),
    "block hook": lambda model, patch: model.blocks[0].register_forward_hook(lambda m, i, o: -o),
    "inner hook": lambda model, patch: model.blocks[0].up.register_forward_hook(lambda m, i, o: -o),
    "function": lambda model, patch: patch.setattr(toys, "activation", lambda x: x.sin()),
    "new block": lambda model, patch: model.blocks.append(
        toys.Block().to(next(model.parameters()).device).requires_grad_(False)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_replay_never_hides_a_change(engine, device, monkeypatch, change):
    model, x = Stack().to(device), tokens(device=device)
    with session(engine, model) as step:
        before = warm_up(step, x)
        CHANGES[change](model, monkeypatch)
        for _ in range(4):
            torch.testing.assert_close(step(x), model(x))
    assert not torch.allclose(before, model(x))


def test_no_replay_while_the_weights_are_not_resident(engine, device):
    class Evicting(ToyHost):
        resident = True

        def hold(self):
            return nullcontext(0 if self.resident else None)

    model, x, host = Stack().to(device), tokens(device=device), Evicting(device)
    with session(engine, model, host) as step:
        warm_up(step, x)
        host.resident = False
        torch.testing.assert_close(step(x), model(x))
        assert step.counted["replays"] == step.report.graphs == 0


def test_graphs_give_way_under_pressure(engine, device):
    model, x, host = Stack().to(device), tokens(device=device), ToyHost(device)
    with session(engine, model, host) as step:
        warm_up(step, x)
        host.memory.free = lambda: 2**28
        for _ in range(3):
            torch.testing.assert_close(step(x), model(x))
        assert step.report.graphs == 0
        assert step.report.replay == "off: VRAM is short"


def replays(step, x):
    torch.testing.assert_close(step(x), step.model(x))
    return step.counted["replays"]


def test_the_least_recently_used_shape_loses_its_graph(engine, device, monkeypatch):
    monkeypatch.setattr(cache, "_FEW_SHAPES", 2)
    monkeypatch.setattr(cache, "_LITTLE_MEMORY", 0)
    first, second, third = (tokens(2, length, device=device) for length in (5, 6, 7))
    with session(engine, Stack().to(device)) as step:
        warm_up(step, first)
        warm_up(step, second)
        assert replays(step, first)
        warm_up(step, third)
        assert step.report.graphs == 2
        assert [replays(step, x) for x in (first, third, second)] == [1, 1, 0]


@pytest.mark.parametrize(
    ("payoff", "planned_steps", "first_replay"),
    [(Payoff.NOW, 20, 3), (Payoff.NOW, 4, 6), (Payoff.LATER, 20, 34), (Payoff.NEVER, 20, None)],
)
def test_capture_waits_until_it_pays(
    engine, device, monkeypatch, payoff, planned_steps, first_replay
):
    monkeypatch.setattr(payoffs, "judge", lambda *_: payoff)
    host, x = ToyHost(device), tokens(device=device)
    host.jobs.planned_steps = planned_steps
    with session(engine, Stack().to(device), host) as step:
        assert next((n for n in range(1, 36) if replays(step, x)), None) == first_replay


def test_smaller_shapes_are_captured_after_their_first_step_and_many_are_kept(engine, device):
    shapes = [tokens(2, length, device=device) for length in range(2, 12)]
    with session(engine, Stack().to(device)) as step:
        warm_up(step, shapes[-2])
        assert [replays(step, x) for x in shapes[:-2] for _ in range(2)] == [0, 1] * 8
        assert [replays(step, shapes[-1]) for _ in range(3)] == [0, 0, 1]
        assert all(replays(step, x) for x in shapes)


class Troubled(Stack):
    """Its captures end in `trouble`."""

    def forward(self, x):
        return in_capture(super().forward(x))


def in_capture(x):
    return trouble(x) if is_capturing() else x


def trouble(x):
    raise torch.OutOfMemoryError("CUDA out of memory")


def troubled_session(engine, model, device):
    host = ToyHost(device)
    host.code.packages |= {__name__.partition(".")[0]}
    host.code.is_adapter = lambda name: name == is_capturing.__module__
    host.code.is_plumbing = lambda module, function: function in ("in_capture", "trouble")
    return session(engine, model, host)


def test_graph_whose_first_replay_is_wrong_is_never_used(engine, device, monkeypatch):
    monkeypatch.setitem(globals(), "trouble", torch.neg)
    model, x = Troubled().to(device), tokens(device=device)
    for _ in range(2):
        with troubled_session(engine, model, device) as step:
            assert not any(replays(step, x) for _ in range(3))
        assert "differed from the uncompiled one" in step.report.replay and step.report.graphs == 0


def test_capture_that_runs_out_of_memory_is_tried_again_in_the_next_run(
    engine, device, monkeypatch
):
    model, x = Troubled().to(device), tokens(device=device)
    with troubled_session(engine, model, device) as step:
        assert not any(replays(step, x) for _ in range(4))
    assert step.report.replay == "off: out of memory"
    monkeypatch.setitem(globals(), "trouble", torch.clone)
    with troubled_session(engine, model, device) as step:
        warm_up(step, x)
