"""Tiny models through ComfyUI's sampler. Eight steps or fewer are never forecast."""

import comfy.ldm.modules.attention as attention
import comfy.model_management
import comfy.nested_tensor
import comfy.sample
import comfy.sd
import pytest
import torch

from plugin.nodes.attach import approximate, approximate_attention, sampler
from support.comfyui.workflows import error
from support.marks import on_request
from support.seeded import models
from support.seeded.architectures import ARCHITECTURES
from support.simulated import interpreted
from warmstart.approximate.attention import run, sparse
from warmstart.base.options import Options

OVERRIDE = "optimized_attention_override"


@pytest.fixture
def engine(tmp_path, monkeypatch):
    own = interpreted.engine(tmp_path, monkeypatch)
    monkeypatch.setattr("plugin.nodes.comfyui.services.services._engine", own)
    monkeypatch.setattr(run, "LEAST_FOR_SPARSE", 500)
    monkeypatch.setattr(run, "_SPARSE_OVERHEAD", 1)
    with torch.no_grad():
        yield own
    comfy.model_management.unload_all_models()


@pytest.fixture
def thinned(monkeypatch):
    """For each sparse call, the length of its sequence and the tokens that may be left out."""
    calls, real = [], sparse.SparseAttention.run

    def noting(way, call):
        if call.q.shape[2] != 640:  # which is the kernels' trial
            calls.append((call.q.shape[2], way.picture))
        return real(way, call)

    monkeypatch.setattr(sparse.SparseAttention, "run", noting)
    return calls


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


CONDITIONS = {
    "h3": {"minimax_keyframes": [{"latent": noise(1, 24, 1, 20, 20), "resolved_frame_index": 0}]},
    "ltx23": {"unprocessed_ltxav_embeds": True},
    "kontext": {"reference_latents": [noise(1, 16, 6, 6)]},
}


class Tiny:
    def __init__(self, folder, name, size):
        self._kind, self._size = ARCHITECTURES[f"tiny_{name}"], size
        self._conditions = CONDITIONS.get(name, {})
        self.model = comfy.sd.load_diffusion_model(str(models.write(folder, f"tiny_{name}")))

    def sample(self, level=None, *, compiled=False, model=None):
        kind, model = self._kind, model or self.model
        model = approximate.attach(model, level, None) if level else model
        model = sampler.attach(model, Options(), None) if compiled else model
        prompt = [[noise(1, 6, kind.text), {"pooled_output": noise(1, 768), **self._conditions}]]
        latent = torch.zeros(1, *kind.latent(*self._size))
        if kind.sound:
            sound = torch.zeros(1, *kind.sound(self._size[2]))
            latent = comfy.nested_tensor.NestedTensor((latent, sound))
        start = comfy.sample.prepare_noise(latent, 1)
        result = comfy.sample.sample(
            model, start, 2, 1.0, "euler", "simple", prompt, prompt, latent,
            disable_pbar=True, seed=1,
        )  # fmt: skip
        return result.unbind()[0] if kind.sound else result


@pytest.mark.parametrize(
    ("name", "size", "blocks", "tokens", "picture"),
    [
        ("wan22", (256, 256, 9), 3, 768, range(768)),
        # Six tokens of text, 100 of the first frame and 74 of sound come first.
        ("h3", (320, 320, 22), 3, 880, range(180, 880)),
        pytest.param("ltx23", (512, 512, 17), 2, 768, range(768), marks=on_request),
        # Six tokens of text come before the picture, and nine of a reference after it.
        pytest.param("kontext", (448, 448, 1), 4, 799, range(15, 784), marks=on_request),
    ],
)
def test_later_steps_are_sparse_alike_with_and_without_compile_model(
    engine, model_folder, thinned, name, size, blocks, tokens, picture
):
    tiny = Tiny(model_folder, name, size)
    exact, ours = tiny.sample(compiled=True), tiny.sample("strong")
    assert thinned == [(tokens, picture)] * blocks
    before = engine.snapshot()["counters"]
    compiled = tiny.sample("strong", compiled=True)
    after = engine.snapshot()["counters"]
    assert thinned == [(tokens, picture)] * 2 * blocks
    assert after["compiled_calls"] - before["compiled_calls"] >= 2 * blocks
    assert all(after[it] == before[it] for it in ("traces", "callouts", "eager_calls"))
    assert error(compiled, ours) < error(ours, exact) / 5 and 1e-5 < error(ours, exact) < 0.1
    assert tiny.sample(compiled=True).equal(exact) and OVERRIDE not in str(tiny.model.model_options)


def halved(function, *args, **kwargs):
    return function(*args, **kwargs) / 2


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=on_request)])
def test_another_nodes_override_still_takes_effect(engine, model_folder, thinned, compiled):
    tiny = Tiny(model_folder, "wan22", (256, 256, 9))
    model = tiny.model.clone()
    model.model_options["transformer_options"][OVERRIDE] = halved
    ours, theirs = tiny.sample("strong", compiled=compiled, model=model), tiny.sample(model=model)
    assert len(thinned) == 3 and error(ours, theirs) < error(tiny.sample(), theirs) / 2
    assert bool(engine.snapshot()["counters"]["compiled_calls"]) == compiled


def test_a_kernel_that_the_user_picked_serves_the_dense_calls(engine, model_folder, thinned):
    tiny, lengths = Tiny(model_folder, "wan22", (256, 256, 9)), []
    if not hasattr(model := tiny.model.clone(), "set_model_optimized_attention"):
        pytest.skip("this ComfyUI has no such choice")

    def picked(q, k, *args, **kwargs):
        lengths.append(k.shape[1])
        return attention.attention_pytorch(q, k, *args, **kwargs)

    model.set_model_optimized_attention(picked)
    tiny.sample("strong", model=model)
    assert len(thinned) == lengths.count(768) == 3 and len(lengths) == 9


def test_attention_that_the_file_picks_and_short_sequences_are_left_alone(
    engine, model_folder, thinned
):
    short, chosen = (Tiny(model_folder, "wan22", (side, side, 9)) for side in (64, 256))
    chosen.model.model.diffusion_model.blocks[0].self_attn.function = print
    assert all(tiny.sample("strong").equal(tiny.sample()) for tiny in (short, chosen))
    assert not thinned


def test_guides_of_ltx_stay_dense(model_folder):
    model = Tiny(model_folder, "ltx23", None).model.model.diffusion_model
    conditions = {
        "latent_shapes": [(1, 128, 12, 20, 30), (1, 8, 90, 16)],
        "keyframe_idxs": torch.empty(1, 3, 1200, 2),
    }
    layout = approximate_attention.layout_of(model, torch.empty(1, 1, 9), conditions)
    assert layout.picture_in(7200) == layout.picture_in(6900) == range(6000)
