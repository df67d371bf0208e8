"""Approximate Model in ComfyUI's own samplers, on a denoiser whose right answer is known."""

import weakref
from functools import partial
from types import SimpleNamespace

import comfy.samplers
import pytest
import torch
from comfy_extras.nodes_context_windows import ContextWindowsManualNode
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode
from torch import nn

from plugin.nodes.approximate_model import ApproximateModel
from plugin.nodes.attach.other_caches import other_cache
from support import ideal
from support.comfyui.own_models import as_model, sample
from support.comfyui.workflows import error
from warmstart.approximate import history, response, run
from warmstart.approximate.levels import LEVELS, WORK

pytestmark = pytest.mark.usefixtures("engine")
LATENT = torch.zeros(2, 4, 16, 16)


class Ideal(nn.Module):
    """Its prompt is the centre of the picture's values."""

    sampling = None  # set for a model that predicts noise

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x, timestep, prompt):
        self.calls += 1
        sigma = timestep if self.sampling is None else self.sampling.sigmas[timestep.long()]
        sigma, centre = (it.view(-1, *[1] * (x.ndim - 1)) for it in (sigma, prompt))
        if self.sampling is None:
            return (x - ideal.denoised(x, 1 - sigma, sigma, centre)) / sigma
        x = x * (1 + sigma**2).sqrt()
        return (x - ideal.denoised(x, 1, sigma, centre)) / sigma


def ideal_model(flow=True):
    model = as_model(denoiser := Ideal(), 4, flow=flow, shift=2.0)
    vars(denoiser)["sampling"] = None if flow else model.model.model_sampling
    return model


def prompt(centre, **options):
    return [[torch.full((1, 1, 1), float(centre)), options]]


def job(model, level=None, latent=LATENT, positive=None, **settings):
    denoiser = model.model.diffusion_model.denoiser
    model = model if level is None else ApproximateModel.execute(model, level)[0]
    before, settings = denoiser.calls, {"steps": 24, "cfg": 2.0} | settings
    result = sample(model, latent, positive or prompt(0.3), prompt(-0.2), **settings)
    return SimpleNamespace(latent=result, calls=denoiser.calls - before)


def distance(model, level, **settings):
    return error(job(model, level, **settings).latent, job(model, **settings).latent)


@pytest.mark.parametrize("flow", [True, False])
def test_each_level_does_its_share_and_beats_fewer_steps(engine, flow):
    model, errors, skipped = ideal_model(flow), [], 0
    exact = job(model).latent
    for level, calls in zip(LEVELS, (18, 12, 8), strict=True):
        result, skipped = job(model, level), skipped + 24 - calls
        assert result.calls == calls
        assert engine.snapshot()["counters"]["skipped_steps"] == skipped
        errors.append(error(result.latent, exact))
        assert errors[-1] < error(job(model, steps=calls).latent, exact) / 3
    assert errors == sorted(errors)


def test_paying_for_forecasts_afterwards_removes_most_of_their_error(monkeypatch):
    paid = distance(model := ideal_model(), "medium")
    monkeypatch.setattr(history.History, "_add_debt", lambda *_: None)
    assert paid < distance(model, "medium") / 2


def test_one_seed_gives_one_picture_and_the_given_model_stays_exact(engine):
    model = ideal_model()
    exact, first = job(model).latent, job(model, "strong").latent
    job(model, "light", seed=5, steps=30)
    assert torch.equal(job(model, "strong").latent, first) and not torch.equal(first, exact)
    before = engine.snapshot()["counters"]
    assert torch.equal(job(model).latent, exact) and engine.snapshot()["counters"] == before


def test_a_picture_does_not_depend_on_the_others_in_its_batch():
    model = ideal_model()
    alone = job(model, "strong", LATENT[:1]).latent
    torch.testing.assert_close(job(model, "strong").latent[:1], alone)


def test_later_node_takes_the_place_of_an_earlier_one():
    model = ideal_model()
    assert job(ApproximateModel.execute(model, "strong")[0], "light").calls == 18


def test_unknown_level_is_refused_by_name():
    with pytest.raises(ValueError, match=r"level is 'extreme'.*light, medium, strong"):
        ApproximateModel.execute(ideal_model(), "extreme")


@pytest.mark.parametrize("sampler", ["euler", "heun"])
@pytest.mark.parametrize("steps", [1, 8])
def test_short_run_keeps_its_bits_and_says_so(engine, steps, sampler):
    model, settings = ideal_model(), {"steps": steps, "sampler": sampler}
    assert torch.equal(job(model, "strong", **settings).latent, job(model, **settings).latent)
    status = engine.snapshot()
    assert status["counters"]["skipped_steps"] == 0
    assert status["messages"] == ["no step is skipped: a run of 8 steps or fewer needs them all."]


def test_rising_sigmas_are_not_forecast(engine):
    model, sigmas = ideal_model(), torch.linspace(0.05, 0.9, 21)
    assert distance(model, "strong", sigmas=sigmas) == 0
    assert "do not fall" in engine.snapshot()["messages"][0]


def test_adaptive_sampler_is_not_forecast(engine):
    assert distance(ideal_model(flow=False), "strong", sampler="dpm_adaptive") == 0
    assert "chooses its steps" in engine.snapshot()["messages"][0]


@pytest.mark.parametrize(
    "sampler", [it for it in comfy.samplers.SAMPLER_NAMES if not it.endswith(("_gpu", "adaptive"))]
)
def test_every_sampler_does_half_its_work_and_stays_near(sampler):
    model, settings = ideal_model(flow=False), {"sampler": sampler, "steps": 20, "cfg": 1.5}
    exact, ours = job(model, **settings), job(model, "medium", **settings)
    fewer = job(model, **settings | {"steps": 10})
    assert ours.calls / exact.calls == pytest.approx(WORK["medium"], abs=0.02)
    # These add the same noise at any number of steps.
    allowed = 1.5 if "m_sde" in sampler else 0.75
    assert error(ours.latent, exact.latent) < allowed * error(fewer.latent, exact.latent)


@pytest.mark.parametrize("flow", [True, False])
@pytest.mark.parametrize(
    "sampler", ["euler", "heun", "uni_pc", "euler_cfg_pp", "euler_ancestral", "dpmpp_2m_sde"]
)
def test_trends_count_less_only_where_the_sampler_adds_noise(sampler, flow, monkeypatch):
    settings = {"model": ideal_model(flow), "level": "strong", "sampler": sampler}
    usual = job(**settings).latent
    monkeypatch.setattr(run, "_TRUST_WITH_NOISE", 1)
    assert torch.equal(job(**settings).latent, usual) != sampler.endswith(("ancestral", "sde"))


@pytest.mark.parametrize("flow", [True, False])
@pytest.mark.parametrize(
    ("sampler", "allowed"), [("euler_ancestral", 0.7), ("dpmpp_2m_sde", 0.9), ("er_sde", 1.05)]
)
def test_forecasts_answer_the_noise_that_a_sampler_adds(sampler, allowed, flow, monkeypatch):
    """er_sde adds so little that there is nothing to gain."""
    answering = distance(model := ideal_model(flow), "medium", sampler=sampler)
    monkeypatch.setattr(response.NoiseResponse, "suits", lambda x: False)
    assert answering < allowed * distance(model, "medium", sampler=sampler)


def test_partial_denoise_with_a_mask():
    model, start = ideal_model(), torch.linspace(-1, 1, LATENT.numel()).view_as(LATENT)
    mask = (torch.arange(16) < 8).float().expand(1, 16, 16)
    settings = {"latent": start, "denoise": 0.6, "noise_mask": mask}
    ours = job(model, "medium", **settings)
    assert ours.calls == 12 and distance(model, "medium", **settings) < 0.002
    torch.testing.assert_close(ours.latent[..., 8:], start[..., 8:])


def test_two_experts_each_do_their_share_and_hand_over_a_corrected_latent():
    def both(level, steps=20):
        high = job(ideal_model(), level, steps=steps, last_step=steps // 2)
        later = {"start_step": steps // 2, "disable_noise": True, "positive": prompt(0.5)}
        low = job(ideal_model(), level, high.latent, steps=steps, **later)
        return low.latent, (high.calls, low.calls)

    (exact, _), (fewer, _), (ours, calls) = both(None), both(None, 10), both("medium")
    assert calls == (5, 5) and error(ours, exact) < error(fewer, exact) / 2


def test_a_prompt_that_takes_over_starts_a_history_of_its_own():
    positive = prompt(1.0, end_percent=0.45) + prompt(-1.0, start_percent=0.45)
    model = ideal_model()
    assert 12 < job(model, "medium", positive=positive).calls <= 14
    assert distance(model, "medium", positive=positive) < 0.02


def test_guidance_that_calls_the_model_again_has_its_own_history():
    def guide(given):
        other = [it | {"model_conds": given["uncond"][0]["model_conds"]} for it in given["cond"]]
        rest = given["input"], given["sigma"], given["model_options"]
        (weaker,) = comfy.samplers.calc_cond_batch(given["model"], [other], *rest)
        return given["denoised"] + given["cond_denoised"] - weaker

    (model := ideal_model()).set_model_sampler_post_cfg_function(guide)
    assert job(model, "medium").calls == 24 and distance(model, "medium") < 0.01


@pytest.mark.parametrize("schedule", ["standard_static", "standard_uniform", "looped_uniform"])
def test_context_windows_get_the_forecasts_of_their_own_frames(engine, schedule):
    whole, video = ideal_model(), torch.zeros(1, 4, 12, 4, 4)
    windowed = ContextWindowsManualNode.execute(
        whole, 6, 2, schedule, 1, False, "pyramid", 2, False
    )
    ours = job(windowed[0], "medium", video).latent
    assert engine.snapshot()["counters"]["skipped_steps"] == 12
    # This denoiser looks at each value alone, so windows change nothing unless they get mixed up.
    torch.testing.assert_close(ours, job(whole, "medium", video).latent, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("sampler", "latents"), [("euler", 8), ("euler_ancestral", 9)])
def test_history_is_counted_and_does_not_grow(engine, sampler, latents):
    model = ideal_model()
    for steps in (20, 80):
        job(model, "medium", steps=steps, sampler=sampler)
        figures = engine.snapshot()["approximation"]
        assert figures.pop("history_bytes") == latents * LATENT.nbytes
        assert figures == dict(level="medium", steps=steps, calls=steps, skipped=steps // 2)


def test_cancelled_run_lets_go_of_its_history(monkeypatch):
    made, create = weakref.WeakSet(), history.History

    def remembered(device):
        made.add(new := create(device))
        return new

    def cancel(step, *_):
        if step == 9:
            assert len(made) == 2
            raise KeyboardInterrupt

    monkeypatch.setattr(run, "History", remembered)
    with pytest.raises(KeyboardInterrupt) as kept_by_the_host:
        job(ideal_model(), "medium", callback=cancel, sampler="euler_ancestral")
    assert not made and kept_by_the_host


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("node", [EasyCacheNode, LazyCacheNode])
def test_it_does_not_stack_on_comfyuis_caches(engine, node, ours_first):
    model, cached = ideal_model(), lambda it: node.execute(it, 0.2, 0.15, 0.95, False)[0]
    if ours_first:
        both = job(cached(ApproximateModel.execute(model, "strong")[0]))
    else:
        both = job(cached(model), "strong")
    assert torch.equal(both.latent, job(cached(model)).latent)
    status = engine.snapshot()
    assert status["counters"]["skipped_steps"] == 0
    assert status["messages"][0].startswith("Approximate Model is off: another node applies")


def from_pack(module, name):
    def function():
        pass

    function.__module__, function.__qualname__ = module, name
    return function


@pytest.mark.parametrize(
    ("module", "name", "found"),
    [
        ("/c/custom_nodes/ComfyUI-TeaCache.nodes", "Node.apply.<locals>.wrapper", "TeaCache"),
        ("C:\\c\\Comfy-WaveSpeed.nodes", "ApplyFBCacheOnModel.patch.<locals>.wrapper", "FBCache"),
        ("/c/ComfyUI-KJNodes.nodes", "NABLA_AttentionKJ.patch.<locals>.override", "NABLA"),
        ("/c/ComfyUI-RadialAttn.nodes", "attention", "RadialAttn"),
        ("/home/spectrum/ComfyUI-KJNodes.nodes", "sage", None),
        ("/c/ComfyUI-Tools.nodes", "ImageCache.load", None),
        ("comfy_extras.nodes_flux", "FluxKVCache.execute", None),
        ("/c/ComfyUI-Advanced-ControlNet.sampling", "SparseCtrlAdvanced.wrapper", None),
    ],
)
def test_other_packs_are_known_by_the_names_of_their_methods(module, name, found):
    function, plain = from_pack(module, name), ideal_model()
    places = [
        {"model_function_wrapper": partial(function)},
        {"transformer_options": {"optimized_attention_override": function}},
        {"transformer_options": {"wrappers": {"diffusion_model": {None: [function]}}}},
    ]
    assert [other_cache(plain, options) for options in places] == [found] * 3
    (patched := plain.clone()).add_object_patch("forward", function)
    assert other_cache(patched, {}) == found
    plain.model.diffusion_model.forward = function
    assert other_cache(plain, {}) == found
