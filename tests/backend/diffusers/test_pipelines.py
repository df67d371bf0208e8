"""`warmstart.compile` on diffusers' own pipelines: their options, their weights, and undoing it."""

import copy
import gc
import weakref
from functools import partial

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor

import warmstart
from support.comfyui.workflows import error
from support.seeded import pipelines
from support.seeded.pipeline_pairs import ATTENTION, Pair, denoise, step_after
from support.seeded.pipelines import image
from warmstart.diffusers import process

pytestmark = pytest.mark.usefixtures("pipeline_engine")


@pytest.mark.parametrize("family", ["sd15", "sdxl", "sd3", "flux"])
def test_pipeline_matches_and_new_sizes_and_weights_compile_nothing(family, device):
    pair = Pair(getattr(pipelines, family), device)
    first = pair.compare()
    assert pair.counted["vae_calls"] == 1
    other = pipelines.seeded(copy.deepcopy(pipelines.denoiser(pair.plain)), 7).state_dict()
    pair.change(lambda pipe: pipelines.denoiser(pipe).load_state_dict(other))
    assert error(pair.compare(), first) > 0.05
    pair.compare(height=40, width=32, tokens=9)
    assert pair.counted["traces"] == 0


def test_weights_stored_in_fp8_are_left_to_their_layers():
    pair = Pair(pipelines.sd15)
    pair.change(lambda pipe: pipe.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32))
    pair.compare(compiled=False)
    assert pair.counted["eager_calls"] > 0


def test_weights_written_in_a_callback_take_effect(device):
    pair = Pair(pipelines.sd15, device)
    other = pipelines.seeded(copy.deepcopy(pair.plain.unet), 7).state_dict()

    def flip(pipe):
        for weight in pipe.unet.parameters():
            if weight.ndim == 4:
                weight.data.copy_(weight.flip(-1))

    previous = denoise(pair.plain)
    for write in (flip, lambda pipe: pipe.unet.load_state_dict(other)):
        with torch.inference_mode():
            result = pair.compare(call=partial(step_after, write))
        assert error(result, previous) > 0.1
        assert device == "cpu" or pair.counted["replays"] > 1
        previous = result


def test_weight_of_the_vae_written_between_two_calls_takes_effect():
    pair, latent = Pair(pipelines.sd15), torch.randn(1, 4, 8, 12)
    for _ in range(2):
        with torch.inference_mode():
            assert error(*(p.vae.decode(latent).sample for p in (pair.ours, pair.plain))) < 2e-4
            pair.change(lambda pipe: pipe.vae.decoder.conv_in.weight.data.neg_())
    report = process.engine().state_of(pair.ours.vae.decoder, "", "", torch.device("cpu")).report
    assert report.state == "compiled"


def test_controlnet_at_any_strength(device):
    pair, hint = Pair(partial(pipelines.sd15, controlnet=True), device), torch.rand(1, 3, 16, 24)
    strong, weak = (
        pair.compare(image=hint, controlnet_conditioning_scale=scale, num_inference_steps=5)
        for scale in (1.0, 0.3)
    )
    assert error(strong, weak) > 1e-2 and pair.counted["traces"] == 0
    names = {m["name"] for m in warmstart.snapshot()["models"] if m["state"] == "compiled"}
    assert {"ControlNetModel", "UNet2DConditionModel"} <= names


def test_nothing_in_a_plain_unet_rules_out_a_replay():
    pair = Pair(pipelines.sd15)
    pair.compare()
    report = process.engine().state_of(pair.ours.unet, "", "", torch.device("cpu")).report
    assert (report.state, report.replay) == ("compiled", "off: it needs a CUDA device")


def test_freeu_and_another_processor_keep_their_effect():
    pair = Pair(pipelines.sd15)
    base = pair.compare()
    pair.change(lambda pipe: pipe.enable_freeu(0.5, 0.2, 1.3, 1.4))
    freeu = pair.compare()

    class Halving(AttnProcessor):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs) / 2

    pair.change(lambda pipe: pipe.unet.set_attn_processor(Halving()))
    assert error(pair.compare(compiled=False), freeu) > 1e-2 < error(freeu, base)
    assert pair.counted["compiled_calls"] == 0


def test_image_to_image_with_a_vae_that_changes_its_type(device):
    def make():
        return diffusers.StableDiffusionXLImg2ImgPipeline(**pipelines.sdxl().components)

    pair, source = Pair(make, device), torch.rand(1, 3, 16, 24)
    for _ in range(2):
        pair.change(lambda pipe: pipe.vae.half().float())
        pair.compare(image=source, strength=1.0)
        assert pair.counted["vae_calls"] == 2
    assert pair.counted["traces"] == 0


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("kind", ["model", "sequential"])
def test_cpu_offload_before_or_after(device, kind, first):
    pair = Pair(pipelines.sd15, device)
    if (kind, device) == ("sequential", "cpu"):
        pytest.skip("diffusers cannot offload layers from the CPU to itself")
    pair.change(lambda pipe: getattr(pipe, f"enable_{kind}_cpu_offload")(device=device))
    if first:
        warmstart.compile(warmstart.restore(pair.ours))
    for seed in range(2):
        pair.compare(compiled=kind == "model", seed=seed)


def test_restored_or_copied_pipeline_is_the_plain_one():
    pair = Pair(pipelines.sd15)
    warmstart.compile(pair.ours)
    pair.compare()
    copied, counters = copy.deepcopy(pair.ours), warmstart.snapshot()["counters"]
    for pipe in (copied, warmstart.restore(pair.ours)):
        assert type(pipe) is type(pair.plain) and torch.equal(image(pipe), image(pair.plain))
    assert vars(pair.ours.unet).keys() == vars(pair.plain.unet).keys()
    assert warmstart.snapshot()["counters"] == counters


def test_deleted_pipeline_is_freed_without_a_collection():
    pipe = warmstart.compile(pipelines.sd15())
    image(pipe)
    gc.collect()
    gc.disable()
    try:
        models = [weakref.ref(m.conv_in.weight) for m in (pipe.unet, pipe.vae.decoder)]
        del pipe
        assert [model() for model in models] == [None, None]
    finally:
        gc.enable()


def test_module_alone_sees_every_write_and_still_trains(device):
    ours, plain = (pipelines.sd15().unet.to(device) for _ in range(2))
    warmstart.compile(ours)
    x, prompt = torch.randn(2, 4, 8, 12, device=device), torch.randn(2, 5, 16, device=device)
    before = warmstart.snapshot()["counters"]["compiled_calls"]
    with torch.no_grad():
        for time in (900, 500.5, 100, 50, 10):
            assert error(ours(x, time, prompt).sample, plain(x, time, prompt).sample) < 5e-3
            for model in (ours, plain):
                model.down_blocks[0].resnets[0].conv1.weight.data.neg_()
    assert warmstart.snapshot()["counters"]["compiled_calls"] > before
    ours(x, 1, prompt).sample.sum().backward()
    assert ours.conv_in.weight.grad.any()
    model = weakref.ref(ours)
    del ours
    gc.collect()
    assert model() is None


@pytest.mark.gpu
def test_moving_to_the_cpu_gives_the_vram_back():
    pair = Pair(pipelines.sd15, "cuda")
    weights = pipelines.lora(pipelines.sd15, 2, ATTENTION)
    pair.change(lambda pipe: pipe.load_lora_weights(dict(weights)))
    pair.compare(num_inference_steps=6)
    assert pair.counted["replays"] > 0, warmstart.snapshot()["models"]
    pair.change(lambda pipe: pipe.to("cpu"))
    before = torch.cuda.memory_allocated()
    pair.change(lambda pipe: pipe.to("cuda"))
    pair.compare(num_inference_steps=6)
    pair.change(lambda pipe: pipe.to("cpu"))
    assert torch.cuda.memory_allocated() <= before
    assert pair.ours.unet not in process.engine().holders(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("target", "when", "words"),
    [
        ("model.safetensors", "auto", "a str is neither"),
        (torch.nn.ReLU(), "soon", "when is 'soon'"),
    ],
)
def test_bad_argument_is_named(target, when, words):
    with pytest.raises((TypeError, ValueError), match=words):
        warmstart.compile(target, when=when)
