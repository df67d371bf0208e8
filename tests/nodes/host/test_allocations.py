"""The Comfy compiler's recording, by its rules on a CPU. tests/e2e/gpu has the real one."""

from contextlib import contextmanager, nullcontext
from functools import partial

import comfy.model_prefetch as prefetch
import comfy.ops
import pytest
import torch
from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher
from torch import nn
from torch.testing import assert_close

from plugin.nodes.comfyui.compat import Capability, capabilities
from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host import ComfyHost
from support import toys
from support.simulated import comfy_compiler, interpreted
from warmstart.torchutil import modules

CPU, OPS, STEPS = torch.device("cpu"), comfy.ops.disable_weight_init, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (OPS.Linear(toys.WIDTH, toys.WIDTH) for _ in range(2))
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.2)

    def forward(self, x):
        return x.add_(self.down(self.up(x).tanh()))


class Model(toys.Stack):
    """As Qwen-Image 2.1, it also calls each block in a pause, for a result that it keeps."""

    def forward(self, x, compiler, own_recording):
        x, kept = x.clone(), []
        if own_recording:
            compiler.malloc_graph_begin(CPU)
        for block in self.blocks:
            compiler.next_block(block)
            with compiler.pause_malloc_graph():
                kept.append(block(x * 2).sin())
            x = block(x)
        compiler.next_block(None)
        if own_recording:
            compiler.malloc_graph_end()
        return x + sum(kept)


@pytest.fixture
def compiler(monkeypatch):
    patch = partial(monkeypatch.setattr, raising=False)
    made = comfy_compiler.on_cpu(patch)
    made.install(patch)
    patch(modules, "foreign_mode", lambda: None)
    patch(capabilities, "off", {})
    patch(capabilities, "_confirmed", set())
    return made


@pytest.fixture
def sample(compiler, tmp_path, monkeypatch):
    """Compares each step with eager. Returns the last."""
    engine, model, x = interpreted.engine(tmp_path, monkeypatch), Model(Block), toys.tokens()
    patcher, expected = ModelPatcher(model, CPU, CPU), model(x, compiler, False)

    def run(change=None, around_step=False, recorded=True):
        host = ComfyHost(patcher, torch.float32, Progress(None))
        host.code.packages |= {__name__.partition(".")[0]}
        if change:
            change(host)
        args.disable_comfy_compiler = not recorded
        seeing = comfy_compiler.Allocating(compiler) if recorded else nullcontext()
        with toys.Session(engine, model, host=host) as step, seeing:
            for _ in range(STEPS):
                result = torch.empty_like(x)
                with host.allocations.model_call() if around_step else nullcontext():
                    if around_step:
                        compiler.malloc_graph_begin(CPU)
                    result.copy_(step(x, compiler, not around_step))
                    compiler.malloc_graph_end()
                assert_close(result, expected)
        compiler.cleanup_malloc_graph()
        assert args.disable_comfy_compiler is not recorded
        return step

    run(recorded=False)  # a trace takes no other mode
    for variants in engine.regions._variants.values():
        variants[0].install(variants[0].code, [])  # so that it is checked again
    return run


def streamed(host):
    """Each block's weights come in a buffer that takes the place of the one before."""
    lend, buffers = host.weights.lend, []

    @contextmanager
    def through_a_buffer(slots):
        with lend(slots) as weights:
            buffers[:] = [weight.clone() for weight in weights]
            yield list(buffers)
            buffers.append(torch.empty(8))

    host.weights.in_place = host.weights.divide = lambda _: None
    host.weights.lend = through_a_buffer


def copied(host):
    host.weights.moves_between_runs = lambda *_: True


@pytest.mark.parametrize("around_step", [False, True])
@pytest.mark.parametrize("weights", [streamed, copied])
def test_all_steps_but_that_of_a_first_call_are_recorded(sample, compiler, weights, around_step):
    for recorded in (STEPS - 1, 2 * STEPS - 1):
        step = sample(weights, around_step)
        assert (step.counted["compiled_calls"], step.counted["eager_calls"]) == (4, 0)
        assert (compiler.counted["steps"], compiler.counted["rogues"]) == (recorded, 0)
    assert compiler.counted["bytes"] and not capabilities.off


def test_tensor_that_outlives_its_block_ends_the_recording_before_it_is_freed(sample, compiler):
    def careless(host):
        streamed(host)
        host.allocations.aside = nullcontext

    def reckless(host):
        careless(host)
        host.allocations.after_block = lambda: None

    sample(streamed)
    recorded = compiler.counted["steps"]
    assert sample(careless).counted["compiled_calls"] == 4
    assert compiler.counted["steps"] == recorded
    with pytest.raises(RuntimeError, match="memory compile error"):
        sample(reckless)


@pytest.mark.parametrize("around_step", [False, True])
def test_compiler_that_works_otherwise_is_off_during_our_steps(
    sample, compiler, monkeypatch, around_step
):
    monkeypatch.setattr(comfy_compiler.Recording, "use_stream", lambda *_: nullcontext())
    assert sample(streamed, around_step).counted["compiled_calls"] == 4
    assert not compiler.counted["steps"] and set(capabilities.off) == {Capability.RECORDING}


def test_compiler_that_cannot_be_turned_off_gets_the_model_as_it_is(sample, compiler, monkeypatch):
    monkeypatch.setattr(compiler, "malloc_graph_enabled", lambda _: True)
    monkeypatch.setattr(prefetch, "malloc_graph_enabled", lambda _: True)
    step = sample(streamed)
    assert step.counted["compiled_calls"] == 0 and compiler.counted["steps"] == STEPS
    assert "cannot be turned off" in str(step.engine.snapshot())
