"""Whatever is done to a pipeline's LoRAs takes effect, and compiles nothing."""

import copy
from functools import partial

import peft
import pytest
import torch
from peft.tuners.lora import layer as lora_layers

import warmstart
from support.comfyui.workflows import error
from support.seeded import pipelines
from support.seeded.pipeline_pairs import (
    ATTENTION,
    MIXED,
    SCALED,
    Pair,
    denoise,
    mixed_lora,
    once_inside,
    step_after,
)
from support.seeded.pipelines import image
from warmstart.diffusers import lora, process
from warmstart.guards.recorder import Recorder
from warmstart.runtime.bindings import WeightBindings
from warmstart.runtime.run import Run

pytestmark = pytest.mark.usefixtures("pipeline_engine")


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


def test_lora_can_change_in_the_middle_of_a_run(device):
    pair, weights = Pair(pipelines.sd15, device), pipelines.lora(pipelines.sd15, 2, ATTENTION)
    pair.change(lambda pipe: pipe.load_lora_weights(dict(weights), adapter_name="a"))

    def fade(pipe, step, time, values):
        pipe.set_adapters("a", [3.0, -2.0, 0.0, 0.5, 1.0][step])
        return values

    pair.compare(num_inference_steps=5, callback_on_step_end=fade)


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
    pair.compare(compiled=False, call=denoise, **SCALED)
    assert pair.counted["eager_calls"] == 1 and pair.counted["compiled_calls"] > 0
    report = process.engine().state_of(pair.ours.unet, "", "", torch.device("cpu")).report
    assert report.uncompiled == {"a layer inside has a forward hook": 1}


def test_scale_reaches_the_loras_of_a_model_that_applies_it_itself(monkeypatch):
    monkeypatch.setattr(lora, "_scale_argument", lambda _: None)  # as in older diffusers
    pair = Pair(pipelines.sd15).load()
    unscaled = pair.compare(call=denoise)
    assert error(pair.compare(compiled=False, call=denoise, **SCALED), unscaled) > 0.1


def _no_hook(*_):
    pass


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
