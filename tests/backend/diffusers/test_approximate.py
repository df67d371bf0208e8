"""Forecasts in diffusers' own pipelines and schedulers, on a denoiser whose answer is known."""

import copy
from types import SimpleNamespace

import diffusers
import pytest
import torch
from torch import nn

from support import ideal
from support.comfyui.workflows import error
from support.seeded import pipelines
from support.seeded.pipelines import image
from warmstart.diffusers.approximate import approximating, check
from warmstart.torchutil import modules

STEPS = 24


@pytest.fixture(autouse=True)
def own_engine(engine, monkeypatch):
    monkeypatch.setattr("warmstart.diffusers.approximate.engine", lambda: engine)


class Ideal(nn.Module):
    def __init__(self, scheduler, centre=0.3):
        super().__init__()
        self.alphas, self.centre = getattr(scheduler, "alphas_cumprod", None), centre
        self.prediction, self.calls = scheduler.config.get("prediction_type", "flow_prediction"), 0

    def forward(self, x, timestep):
        self.calls += 1
        if self.prediction == "flow_prediction":
            noise = timestep / 1000
            return ((x - ideal.denoised(x, 1 - noise, noise, self.centre)) / noise,)
        below = min(int(timestep), 998)
        alpha = torch.lerp(*self.alphas[below : below + 2], float(timestep) - below)
        signal, noise = alpha.sqrt(), (1 - alpha).sqrt()
        picture = ideal.denoised(x, signal, noise, self.centre)
        epsilon = (x - signal * picture) / noise
        answers = dict(epsilon=epsilon, v_prediction=signal * epsilon - noise * picture)
        return (answers.get(self.prediction, picture),)


class Loop:
    """The loop that pipelines have in common. Sound has a copy of the scheduler, as in LTX-2."""

    def __init__(self, scheduler):
        self.scheduler, self.config = scheduler, {}
        self.models = [Ideal(scheduler), Ideal(scheduler, -0.4)]

    def __call__(self, steps=STEPS):
        torch.manual_seed(0)
        self.scheduler.set_timesteps(steps)
        schedulers = self.scheduler, copy.deepcopy(self.scheduler)
        scale = getattr(self.scheduler, "init_noise_sigma", 1)
        latents = [torch.randn(1, 4, 16, 16) * scale, torch.randn(1, 2, 8, 8) * scale]
        for timestep in self.scheduler.timesteps:
            scaled = [
                it.scale_model_input(x, timestep) if hasattr(it, "scale_model_input") else x
                for it, x in zip(schedulers, latents, strict=True)
            ]
            outputs = [model(x, timestep)[0] for model, x in zip(self.models, scaled, strict=True)]
            latents = [
                it.step(output, timestep, x).prev_sample
                for it, output, x in zip(schedulers, outputs, latents, strict=True)
            ]
        return latents


SCHEDULERS = [
    ("FlowMatchEulerDiscrete", dict(shift=2.0)), ("FlowMatchHeunDiscrete", {}), ("DDIM", {}),
    ("DDIM", dict(prediction_type="v_prediction")), ("DDIM", dict(prediction_type="sample")),
    ("DDPM", {}), ("EulerDiscrete", {}), ("EulerDiscrete", dict(use_karras_sigmas=True)),
    ("EulerDiscrete", dict(prediction_type="v_prediction")), ("EulerAncestralDiscrete", {}),
    ("HeunDiscrete", {}), ("KDPM2Discrete", {}), ("DPMSolverMultistep", {}), ("LMSDiscrete", {}),
    ("PNDM", dict(skip_prk_steps=True)), ("UniPCMultistep", {}),
    ("UniPCMultistep", dict(prediction_type="flow_prediction", use_flow_sigmas=True)),
]  # fmt: skip


@pytest.mark.parametrize(("name", "settings"), SCHEDULERS, ids=str)
def test_half_the_calls_stay_near_in_picture_and_sound(name, settings):
    kind = getattr(diffusers, f"{name}Scheduler")
    unclipped = {"clip_sample": False} if name in ("DDIM", "DDPM") else {}
    pipe = Loop(kind(**settings, **unclipped))
    exact, calls = pipe(), pipe.models[0].calls
    with approximating(pipe, "medium", pipe.models):
        ours = pipe()
    assert pipe.models[0].calls / calls == pytest.approx(1.5, abs=0.05)
    assert type(pipe.scheduler) is kind and modules.CALL not in vars(pipe.models[0])
    # Of a high order, and on so smooth a denoiser, these lose little with half the steps.
    allowed = 2.5 if name in ("FlowMatchHeunDiscrete", "LMSDiscrete", "PNDM") else 1
    for result, fewer, expected in zip(ours, pipe(STEPS // 2), exact, strict=True):
        assert 0 < error(result, expected) < allowed * error(fewer, expected)


def test_each_denoising_of_a_call_is_a_run_of_its_own(engine):
    pipe = Loop(diffusers.EulerDiscreteScheduler())
    with approximating(pipe, "strong", pipe.models):
        first, second = pipe(), pipe()
    assert torch.equal(first[0], second[0])
    assert engine.snapshot()["counters"]["skipped_steps"] == 32


def test_unknown_scheduler_runs_every_step_and_says_why(engine):
    pipe = Loop(diffusers.EDMEulerScheduler())
    pipe.models = [SimpleModel(), SimpleModel()]
    exact = pipe()
    with approximating(pipe, "strong", pipe.models):
        assert torch.equal(pipe()[0], exact[0])
    (message,) = engine.snapshot()["messages"]
    assert "noise levels of this EDMEulerScheduler" in message


def test_model_that_is_not_the_pipelines_own_runs_every_step(engine):
    pipe = Loop(diffusers.EulerDiscreteScheduler())
    exact = pipe()
    with approximating(pipe, "strong", [SimpleModel()]):
        assert torch.equal(pipe()[0], exact[0])
    assert "in turn" in engine.snapshot()["messages"][0]


class SimpleModel(nn.Module):
    def forward(self, x, timestep):
        return (x.tanh(),)


def counted(pipe, level, *names, **settings):
    """The latent, and for each named model how often it ran."""
    models, calls = [getattr(pipe, name) for name in names], []
    with torch.no_grad(), approximating(pipe, level, models):
        hooks = [
            next(model.children()).register_forward_hook(lambda *_, name=name: calls.append(name))
            for name, model in zip(names, models, strict=True)
        ]
        latent = image(pipe, output_type="latent", **{"num_inference_steps": 20} | settings)
    for hook in hooks:
        hook.remove()
    return SimpleNamespace(latent=latent, calls=[calls.count(name) for name in names])


def test_controlnet_is_skipped_with_its_unet():
    pipe, settings = pipelines.sd15(controlnet=True), dict(image=torch.rand(1, 3, 16, 24))
    ours = counted(pipe, "medium", "unet", "controlnet", **settings)
    exact = image(pipe, output_type="latent", num_inference_steps=20, **settings)
    unguided = image(
        pipe,
        output_type="latent",
        num_inference_steps=20,
        **settings,
        controlnet_conditioning_scale=0.0,
    )
    assert ours.calls == [10, 10] and error(ours.latent, exact) < error(unguided, exact) / 2


def test_img2img_does_its_share_of_the_steps_that_it_runs():
    (parts := pipelines.sd15().components)["unet"].register_to_config(sample_size=64)
    pipe = diffusers.StableDiffusionImg2ImgPipeline(**parts, requires_safety_checker=False)
    settings = dict(image=torch.rand(1, 3, 16, 24), num_inference_steps=40, strength=0.5)
    assert counted(pipe, "medium", "unet", **settings).calls == [10]


def test_short_run_keeps_its_bits_and_says_so(engine):
    pipe = pipelines.flux()
    ours = counted(pipe, "strong", "transformer", num_inference_steps=8)
    assert torch.equal(ours.latent, image(pipe, output_type="latent", num_inference_steps=8))
    assert "8 steps or fewer" in engine.snapshot()["messages"][0]


def test_it_does_not_stack_on_a_cache_of_diffusers(engine):
    pipe = pipelines.flux()
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))
    assert counted(pipe, "strong", "transformer").calls == [20]
    assert "approximate is off" in engine.snapshot()["messages"][0]


def test_wans_experts_each_do_their_share_of_both_branches(engine):
    def expert(seed):
        return pipelines.seeded(diffusers.WanTransformer3DModel(
            num_attention_heads=2, attention_head_dim=12, in_channels=4, out_channels=4,
            text_dim=8, freq_dim=8, ffn_dim=16, num_layers=1, rope_max_seq_len=8,
        ), seed)  # fmt: skip

    pipe = diffusers.WanPipeline(
        None, None, None, diffusers.FlowMatchEulerDiscreteScheduler(), expert(0), expert(1), 0.51
    )
    prompts = {f"{it}prompt_embeds": torch.randn(1, 3, 8) for it in ("", "negative_")}

    def video():
        generator, size = torch.Generator().manual_seed(0), dict(height=16, width=16, num_frames=1)
        settings = dict(num_inference_steps=20, output_type="latent", generator=generator)
        return pipe(**prompts, **size, **settings).frames

    exact = video()
    with approximating(pipe, "medium", [pipe.transformer, pipe.transformer_2]):
        assert 0 < error(video(), exact) < 0.2
    assert engine.snapshot()["counters"]["skipped_steps"] == 10


def test_bad_requests_are_refused_by_name():
    with pytest.raises(ValueError, match="approximate is True"):
        check(Loop(diffusers.DDIMScheduler()), True)
    with pytest.raises(TypeError, match="This Linear has none"):
        check(nn.Linear(1, 1), "medium")
