"""`warmstart.compile` on diffusers' own pipelines, each beside an untouched twin."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

import diffusers
import peft
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor
from peft.tuners.lora import layer as lora_layers

import warmstart
from support import pipelines
from support.pipelines import image
from support.workflows import error
from warmstart.compiler.queue import CompileQueue
from warmstart.diffusers import adapters, process
from warmstart.guards.recorder import Recorder
from warmstart.host import memory
from warmstart.runtime.bindings import WeightBindings
from warmstart.runtime.engine import Engine
from warmstart.runtime.run import Run
from warmstart.vae.first_use import Trial

ATTENTION = ["to_q", "to_k", "to_v"]
MIXED = ["to_q", "to_v", "conv1", "upsamplers.0.conv", "conv_in", "linear_2"]
SCALED = {"cross_attention_kwargs": {"scale": 0.6}}


@pytest.fixture(scope="module", autouse=True)
def engine(tmp_path_factory):
    own = Engine(tmp_path_factory.mktemp("store"), CompileQueue(linger=20))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "_make_engine", lambda: own)
        patch.setattr(Trial, "race", lambda *_: None)  # on a CPU the plain VAE would win
        patch.setattr(memory, "may_keep_between_runs", lambda _: True)  # as on a GPU
        yield own


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@cache
def mixed_lora(seed):
    return pipelines.lora(pipelines.sd15, 2, MIXED, seed)


class Pair:
    def __init__(self, make, device="cpu"):
        self.ours, self.plain = warmstart.compile(make().to(device)), make().to(device)
        self.tolerance = 2e-4 if device == "cpu" else 2e-2  # cuDNN convolves in TF32

    def change(self, action):
        for pipe in (self.ours, self.plain):
            action(pipe)

    def compare(self, *, compiled=True, call=image, **settings):
        before = warmstart.snapshot()["counters"]
        result = call(self.ours, **settings)
        status = warmstart.snapshot()
        self.counted = {name: n - before[name] for name, n in status["counters"].items()}
        assert error(result, call(self.plain, **settings)) < self.tolerance
        if compiled:
            counted = self.counted
            assert counted["eager_calls"] == 0 < counted["compiled_calls"], status["messages"]
        return result

    def load(self):
        weights = mixed_lora(0)
        self.change(lambda pipe: pipe.load_lora_weights(copy.deepcopy(weights), adapter_name="a"))
        return self


def after_first_step(action):
    def callback(pipe, step, time, values):
        if step == 0:
            action(pipe)
        return values

    return {"callback_on_step_end": callback}


def step_after(action, pipe):
    """The UNet's next result in the middle of a run. On a GPU there is a graph for it by then."""
    results = []

    def act(pipe):
        results.extend(denoise(pipe) for _ in range(7 if pipe.device.type == "cuda" else 0))
        action(pipe)
        results.append(denoise(pipe))

    image(pipe, output_type="latent", **after_first_step(act))
    return results[-1]


def once_inside(block, action):
    """In the middle of the next step."""

    def hook(*_):
        handle.remove()
        action()

    handle = block.register_forward_pre_hook(hook)


def on_another_thread(function, *args):
    """A hang fails the test, and does not keep the process alive."""
    result = Future()

    def work():
        try:
            result.set_result(torch.no_grad()(function)(*args))
        except Exception as failure:
            result.set_exception(failure)

    threading.Thread(target=work, daemon=True).start()
    return result.result(timeout=60)


def denoise(pipe, **settings):
    """One call of a pipeline's UNet, or of a UNet."""
    unet = getattr(pipe, "unet", pipe)
    x, prompt = (torch.linspace(-20, 20, n, device=unet.device).sin() for n in (768, 160))
    with torch.no_grad():
        return unet(x.view(2, 4, 8, 12), 500, prompt.view(2, 5, 16), **settings).sample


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


@pytest.mark.parametrize(
    ("make", "targets", "argument"),
    [
        (pipelines.sdxl, ["to_out.0", "conv1", "proj_in"], "cross_attention_kwargs"),
        (pipelines.flux, ["proj_mlp", "norm1.linear", "x_embedder"], "joint_attention_kwargs"),
    ],
)
def test_loras_match_and_compile_nothing(device, make, targets, argument):
    pair, loras = Pair(make, device), {"a": (2, ATTENTION, 1), "b": (5, targets, 2)}
    base, compiles = pair.compare(), warmstart.snapshot()["counters"]["compiles"]

    def load(name, pipe, seed=None):
        rank, layers, own = loras[name]
        weights = pipelines.lora(make, rank, layers, seed or own)
        pipe.load_lora_weights(weights, adapter_name=name, hotswap=seed is not None)

    previous = base
    for action, settings in [
        (partial(load, "a"), {}),
        (partial(load, "a", seed=9), {}),
        (partial(load, "b"), {}),
        (lambda pipe: pipe.set_adapters(["a", "b"], [0.5, -1.0]), {}),
        (lambda pipe: None, {argument: {"scale": 0.3}}),
        (lambda pipe: pipe.disable_lora(), {}),
        (lambda pipe: (pipe.enable_lora(), pipe.fuse_lora(lora_scale=0.8)), {}),
        (lambda pipe: (pipe.unfuse_lora(), pipe.unload_lora_weights()), {}),
    ]:
        pair.change(action)
        result = pair.compare(**settings)
        assert error(result, previous) > 2e-3
        previous = result
    assert error(previous, base) < pair.tolerance
    assert warmstart.snapshot()["counters"]["compiles"] == compiles


def test_adapter_that_cannot_be_merged_keeps_its_effect():
    pair, weights = (
        Pair(pipelines.sdxl),
        pipelines.lora(pipelines.sdxl, 2, ATTENTION, use_dora=True),
    )
    base = pair.compare()
    pair.change(lambda pipe: pipe.load_lora_weights(dict(weights)))
    assert error(pair.compare(compiled=False, cross_attention_kwargs={"scale": 0.7}), base) > 1e-2
    assert any("could not be merged" in text for text in warmstart.snapshot()["messages"])


def test_scale_reaches_adapters_of_two_kinds():
    pair = Pair(pipelines.sdxl)

    def add(pipe):
        torch.manual_seed(0)
        pipe.load_lora_weights(pipelines.lora(pipelines.sdxl, 2, ATTENTION), adapter_name="a")
        settings = peft.LoHaConfig(r=2, alpha=20, target_modules=["proj_in"], init_weights=False)
        pipe.unet.add_adapter(settings, "b")
        pipe.unet.set_adapter(["a", "b"])

    pair.change(add)
    pair.compare(compiled=False, cross_attention_kwargs={"scale": 0.3})


def test_weights_stored_in_fp8_are_left_to_their_layers():
    pair = Pair(pipelines.sd15)
    pair.change(lambda pipe: pipe.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32))
    pair.compare(compiled=False)
    assert pair.counted["eager_calls"] > 0


def test_lora_can_change_in_the_middle_of_a_run(device):
    pair, weights = Pair(pipelines.sd15, device), pipelines.lora(pipelines.sd15, 2, ATTENTION)
    pair.change(lambda pipe: pipe.load_lora_weights(dict(weights), adapter_name="a"))

    def fade(pipe, step, time, values):
        pipe.set_adapters("a", [3.0, -2.0, 0.0, 0.5, 1.0][step])
        return values

    pair.compare(num_inference_steps=5, callback_on_step_end=fade)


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


@pytest.mark.parametrize(
    ("make", "targets"), [(pipelines.sd15, MIXED), (pipelines.flux, ["to_q", "x_embedder"])]
)
def test_ordinary_run_merges_and_copies_nothing_again(device, monkeypatch, make, targets):
    pipe, epochs, own = warmstart.compile(make().to(device)), [], WeightBindings._supply
    pipe.load_lora_weights(pipelines.lora(make, 2, targets))
    settings = {"num_inference_steps": 6 if device == "cuda" else 2, "output_type": "latent"}
    image(pipe, **settings)

    def supply(loan, *args, filled):
        epochs.extend([] if filled else [loan._held])
        return own(loan, *args, filled=filled)

    monkeypatch.setattr(WeightBindings, "_supply", supply)
    before = warmstart.snapshot()["counters"]["compiled_calls"]
    image(pipe, **settings)
    assert not epochs and warmstart.snapshot()["counters"]["compiled_calls"] > before


def test_fused_lora_can_be_disabled():
    pair = Pair(pipelines.sd15).load()
    pair.change(lambda pipe: pipe.fuse_lora())
    fused = pair.compare(call=denoise)
    pair.change(lambda pipe: pipe.disable_lora())
    assert error(pair.compare(compiled=False, call=denoise), fused) > 0.1
    pair.compare(call=denoise)


@pytest.mark.parametrize(
    ("device", "from_file"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", False, marks=pytest.mark.gpu)],
)
def test_lora_can_be_hot_swapped_in_a_callback(device, from_file):
    pair = Pair(pipelines.sd15, device).load()
    for weight in pair.ours.unet.parameters() if from_file else ():
        weight.data = torch.from_numpy(weight.detach().numpy())  # torch does not own such memory

    def swap(pipe):
        pipe.load_lora_weights(copy.deepcopy(mixed_lora(9)), adapter_name="a", hotswap=True)

    before = denoise(pair.plain)
    assert error(pair.compare(call=partial(step_after, swap)), before) > 0.1
    assert device == "cpu" or pair.counted["replays"] > 1


def _dilate(conv, *others):
    for layer in (conv, *others):
        layer.dilation = layer.padding = (2, 2)


def _patch_forward(layer):
    own = layer.forward
    layer.forward = lambda x: own(x).tanh()


@pytest.mark.parametrize(
    ("change", "compiled"),
    [
        (lambda layer: _dilate(layer.base_layer, layer.lora_A.a), True),
        (lambda layer: _dilate(layer.base_layer), False),
        (lambda layer: setattr(layer.base_layer, "padding_mode", "circular"), False),
        (lambda layer: layer.lora_B.a.register_forward_hook(lambda *seen: -seen[2]), False),
        (lambda layer: _patch_forward(layer.lora_A.a), False),
        (_patch_forward, False),
        (lambda layer: layer.lora_dropout.update({"a": torch.nn.Tanh()}), False),
        (lambda layer: layer.lora_B.a.weight.data.neg_(), True),
    ],
    ids=["dilation", "base", "padding", "hook", "inner", "forward", "dropout", "write"],
)
def test_later_change_to_a_layer_with_a_lora_takes_effect(change, compiled):
    pair = Pair(pipelines.sd15).load()
    before = pair.compare(call=denoise)
    pair.change(lambda pipe: change(pipe.unet.down_blocks[0].resnets[0].conv1))
    assert error(pair.compare(compiled=compiled, call=denoise), before) > 10 * pair.tolerance


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("kind", [lora_layers.Linear, lora_layers.Conv2d, torch.nn.Identity])
def test_replaced_forward_of_a_loras_class_takes_effect(monkeypatch, kind, first):
    pair, own = Pair(pipelines.sd15).load(), kind.forward
    before = denoise(pair.plain if first else pair.ours)
    monkeypatch.setattr(kind, "forward", lambda layer, x: own(layer, x) / 2)
    assert error(pair.compare(compiled=False, call=denoise), before) > 10 * pair.tolerance
    assert any(f"replaced {kind.__name__}.forward" in m for m in warmstart.snapshot()["messages"])
    monkeypatch.undo()
    pair.compare(call=denoise)


def test_replaced_merging_of_pefts_does_not_reach_an_unfused_lora(monkeypatch):
    monkeypatch.setattr(lora_layers.Linear, "get_delta_weight", lambda *_: torch.zeros(()))
    Pair(pipelines.sd15).load().compare(compiled=False, call=denoise)


def test_hook_can_change_a_lora_in_the_middle_of_a_step():
    pair = Pair(pipelines.sd15).load()

    def change(unet):
        unet.set_adapters("a", -2.0)
        unet.up_blocks[0].resnets[0].conv1.lora_A.a.weight.data.mul_(3)

    pair.change(lambda pipe: once_inside(pipe.unet.mid_block, partial(change, pipe.unet)))
    pair.compare(call=denoise)


def test_scale_reaches_the_loras_of_blocks_that_run_uncompiled():
    pair = Pair(pipelines.sd15).load()
    pair.change(lambda pipe: pipe.unet.mid_block.resnets[0].norm1.register_forward_hook(_no_hook))
    pair.compare(call=denoise, **SCALED)
    report = process.engine().state_of(pair.ours.unet, "", "", torch.device("cpu")).report
    assert report.uncompiled == {"a layer inside has a forward hook": 1}


def test_scale_reaches_the_loras_of_a_model_that_applies_it_itself(monkeypatch):
    monkeypatch.setattr(adapters, "_scale_argument", lambda _: None)  # as in older diffusers
    pair = Pair(pipelines.sd15).load()
    unscaled = pair.compare(call=denoise)
    assert error(pair.compare(compiled=False, call=denoise, **SCALED), unscaled) > 0.1


def _no_hook(*_):
    pass


@pytest.mark.parametrize(
    "action", [lambda pipe: pipe.set_adapters("a", -2.0), lambda pipe: pipe.unload_lora_weights()]
)
def test_another_thread_can_change_loras_during_a_step(action):
    pair = Pair(pipelines.sd15).load()
    pair.change(
        lambda pipe: once_inside(pipe.unet.mid_block, partial(on_another_thread, action, pipe))
    )
    pair.compare(compiled=False, call=denoise)
    pair.compare(call=denoise)


def test_another_thread_sees_the_plain_model_during_a_step():
    pair, seen = Pair(pipelines.sd15).load(), {}
    unet = pair.ours.unet

    def look():
        before = warmstart.snapshot()["counters"]["compiled_calls"]
        seen.update(lora=peft.get_peft_model_state_dict(unet, adapter_name="a"))
        seen.update(copy=copy.deepcopy(unet), pickle=pickle.dumps(unet), result=denoise(unet))
        assert warmstart.snapshot()["counters"]["compiled_calls"] == before

    once_inside(unet.mid_block, partial(on_another_thread, look))
    pair.compare(compiled=False, call=denoise, **SCALED)
    assert pair.counted["compiled_calls"] > 0
    expected = peft.get_peft_model_state_dict(pair.plain.unet, adapter_name="a")
    torch.testing.assert_close(seen["lora"], expected)
    assert b"warmstart" not in seen["pickle"]
    for result in (seen["result"], denoise(seen["copy"]), denoise(pickle.loads(seen["pickle"]))):
        assert torch.equal(result, denoise(pair.plain))


@pytest.mark.parametrize("inside_a_step", [False, True])
def test_callback_or_hook_can_wait_for_models_on_another_thread(inside_a_step):
    pair, latent, results = Pair(pipelines.sd15), torch.randn(1, 4, 8, 12), []

    def use(pipe):
        whole = image(pipe, 3)
        return pipe.vae.decode(latent).sample, denoise(pipe), whole

    def wait(_=None):
        results.extend(on_another_thread(use, pair.ours))

    if inside_a_step:
        once_inside(pair.ours.unet.mid_block, wait)
    before = warmstart.snapshot()["counters"]["compiled_calls"]
    results.append(image(pair.ours, **after_first_step(id if inside_a_step else wait)))
    with torch.no_grad():
        expected = *use(pair.plain), image(pair.plain)
    assert max(error(*two) for two in zip(results, expected, strict=True)) < pair.tolerance
    assert warmstart.snapshot()["counters"]["compiled_calls"] > before


def test_step_with_a_scaled_lora_runs_no_code_that_would_rule_out_a_capture(monkeypatch):
    pair, launch, refusals = Pair(pipelines.sd15).load(), Run._launch, []
    pair.compare(call=denoise)

    def recorded(run, *args):
        recorder = Recorder(args[-2].run.host, ())
        try:
            return recorder.call(launch, run, *args)
        finally:
            refusals.append(recorder.refusals)

    monkeypatch.setattr(Run, "_launch", recorded)
    pair.compare(call=denoise, **SCALED)
    assert refusals == [[]]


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


def test_any_thread_can_call_it(device):
    pair = Pair(pipelines.sd15, device)
    expected = [image(pair.plain, seed, num_inference_steps=5) for seed in range(4)]
    before = warmstart.snapshot()["counters"]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(partial(image, pair.ours, num_inference_steps=5), range(4)))
    assert max(map(error, results, expected)) < pair.tolerance
    after = warmstart.snapshot()["counters"]
    assert after["eager_calls"] == before["eager_calls"]
    assert after["compiled_calls"] > before["compiled_calls"]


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
