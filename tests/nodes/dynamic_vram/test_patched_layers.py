"""A layer that another pack has patched gets its weights from ComfyUI, wherever they are."""

from contextlib import ExitStack

import pytest

from plugin.nodes.comfyui.services import services
from support.comfyui.workflows import error
from support.simulated import interpreted
from warmstart.torchutil.arguments import Call


def scaled(result, factor):
    parts = Call(result)
    return parts.with_tensors([tensor * factor for tensor in parts.tensors]).rebuild()


@pytest.mark.parametrize(
    ("name", "stored", "layers"),
    [
        # One returns dataclasses, one two tensors, and the block only reaches into the third.
        (
            "small_flux",
            None,
            [f"double_blocks.1.{it}" for it in ("img_mod", "img_attn.norm", "txt_attn")],
        ),
        ("tiny_wan21", "scaled", ["blocks.1.cross_attn", "blocks.1.ffn.0"]),
    ],
)
def test_hooked_layers_have_their_lora_resident_and_streamed(
    jobs_of, card, tmp_path, monkeypatch, name, stored, layers
):
    monkeypatch.setattr(services, "_engine", interpreted.engine(tmp_path, monkeypatch))
    jobs, calls = jobs_of(name, stored), []

    def hook(layer, args, result):
        calls.append(layer)
        return scaled(result, 1 + len(calls) / 10)

    def run(compiled):
        calls.clear()
        with ExitStack() as stack:
            for layer in map(jobs.base.model.diffusion_model.get_submodule, layers):
                stack.enter_context(layer.register_forward_hook(hook))
            return jobs.run(jobs.model(0.7, compiled=compiled)), calls.copy()

    run(compiled=False)  # in its first step the LoRA is not rounded in yet
    expected, order = run(compiled=False)
    assert error(expected.latent, jobs.eager(0.7)) > 1e-3
    for size in (card.capacity, 0):
        card.resize(size)
        result, seen = run(compiled=True)
        # ComfyUI rounds a LoRA into quantised weights only if they stay in VRAM.
        jobs.tolerance = 5e-2 if stored and not size else jobs.tolerance
        jobs.require(result, expected.latent)
        assert seen == order and result.counted["callouts"] >= len(order)
    assert card.pinned_pages == 0
