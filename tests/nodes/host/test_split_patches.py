"""An attention patch may change the options of its block, and the rest of the block follows."""

import comfy.ops
import pytest
import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy.ldm.wan.model import WanAttentionBlock
from comfy.model_patcher import ModelPatcher
from torch import nn
from torch.testing import assert_close

from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host import ComfyHost
from support import toys
from support.simulated import interpreted

CPU, OVERRIDE = torch.device("cpu"), "optimized_attention_override"


class Twice(toys.Block):
    def forward(self, x, transformer_options):
        for number in range(2):
            gain = 3.0 if transformer_options.get(f"loud_{number}") else 1.0
            y = super().forward(x)
            x = x + gain * attention_pytorch(y, y, y, 2, transformer_options=transformer_options)
        return x


class Wan(nn.Module):
    def __init__(self):
        super().__init__()
        settings = {"operations": comfy.ops.disable_weight_init}
        self.blocks = nn.ModuleList(
            WanAttentionBlock("t2v_cross_attn", toys.WIDTH, 32, 2, operation_settings=settings)
            for _ in range(2)
        )
        generator = torch.Generator().manual_seed(0)
        for weight in self.requires_grad_(False).parameters():
            weight.normal_(std=0.3, generator=generator)

    def forward(self, x, transformer_options):
        angles = torch.eye(2).repeat(1, x.shape[1], 1, 4, 1, 1)
        for block in self.blocks:
            x = block(x, x[:, None].sin(), angles, x.cos(), transformer_options=transformer_options)
        return x


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """`make` gives a step's options, and notes the calls of their patch in a list."""
    engine = interpreted.engine(tmp_path, monkeypatch)

    def run(model, make):
        patcher, ours, theirs = ModelPatcher(model, CPU, CPU), [], []
        host = ComfyHost(patcher, torch.float32, Progress(None))
        host.code.packages |= {"support"}
        with toys.Session(engine, model, host=host) as step:
            result = step(toys.tokens(), transformer_options=(options := make(ours)))
        expected = model(toys.tokens(), transformer_options=(expected_options := make(theirs)))
        assert_close(result, expected, atol=1e-4, rtol=1e-4)
        assert ours == theirs and options.keys() == expected_options.keys()
        return step.counted["compiled_calls"], list(step.report.uncompiled)

    return run


def halved(function, *args, **kwargs):
    return function(*args, **kwargs) / 2


@pytest.mark.parametrize(
    ("edit", "compiled"),
    [
        (lambda options: options.update(note=object()), 2),
        (lambda options: options.update(loud_0=True, loud_1=True), 1),
        (lambda options: options.pop("note", None), 1),
        (lambda options: options.update(loud_1=True), 1),
        (lambda options: options.update({OVERRIDE: halved}), 1),
    ],
    ids=["other value", "new name", "removed", "switch", "other override"],
)
def test_override_that_edits_the_options(compare, edit, compiled):
    def make(calls):
        def override(function, *args, **kwargs):
            calls.append(sorted(kwargs["transformer_options"]))
            edit(kwargs["transformer_options"])
            return function(*args, **kwargs)

        return {OVERRIDE: override, "note": 0, "loud_1": False}

    reasons = ["an attention override changes the options of its block"] * (compiled < 2)
    assert compare(toys.Stack(Twice), make) == (compiled, reasons)


@pytest.mark.parametrize(("name", "compiled"), [("note", 2), (OVERRIDE, 1)])
def test_wans_patch_may_leave_notes_and_the_override_that_it_adds_runs(compare, name, compiled):
    def make(calls):
        def patch(given):
            calls.append(name in given["transformer_options"])
            given["transformer_options"][name] = halved
            return given["x"] * 2

        return {"patches": {"attn1_patch": [patch]}}

    assert compare(Wan(), make)[0] == compiled


class Counting(toys.Block):
    def forward(self, x, transformer_options):
        y = self.down(self.up(x))
        return x + y * len(transformer_options)


def test_hook_that_comes_by_the_options_on_its_own(compare):
    model, now = toys.Stack(Counting), {}
    model.blocks[0].up.register_forward_hook(lambda *_: now["options"].update(more=1))

    def make(calls):
        now["options"] = {}
        return now["options"]

    assert compare(model, make) == (1, ["the patched layer up changes the options of its block"])
