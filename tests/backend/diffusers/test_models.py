"""Today's models: their own attention processors, their rotations, and the precisions."""

import copy
from functools import partial

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache
from peft import LoraConfig

import warmstart
from support.comfyui.workflows import error
from support.denoiser_sweep import outcome
from support.marks import on_request
from support.seeded import denoisers, newer_pipelines
from support.seeded.pipeline_pairs import Pair
from warmstart.compiler.tracing import trace
from warmstart.diffusers import process
from warmstart.ops.fused import ROPE

pytestmark = pytest.mark.usefixtures("traced_engine")


def test_the_sweep_can_build_every_class():
    assert denoisers.classes().keys() == denoisers.cases().keys(), diffusers.__version__


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("qwen", {}),
        ("wan21", {"num_frames": 5}),
        pytest.param("z_image", {}, marks=on_request),
        pytest.param("flux_dev", {}, marks=on_request),
    ],
)
def test_pipeline_matches_with_norm_and_rotation_in_one_kernel(device, name, size, monkeypatch):
    graphs, fuse = [], trace.fuse
    monkeypatch.setattr(
        trace, "fuse", lambda graph, names: graphs.append(graph) or fuse(graph, names)
    )
    pair = Pair(partial(newer_pipelines.pipeline, name, "tiny", device, torch.float32), device)
    pair.compare(call=newer_pipelines.generate, width=48, height=32, **size)
    assert pair.counted["vae_calls"] == 1 and graphs
    for graph in graphs:
        ropes = [node for node in graph.nodes if node.target is ROPE]
        assert [len(rope.args[1]) for rope in ropes] == [len(rope.args[0]) for rope in ropes]
        assert len(ropes) == 2
    pair.compare(call=newer_pipelines.generate, width=64, height=48, **size)
    assert pair.counted["traces"] == 0


@pytest.mark.parametrize(
    "name",
    [
        "SanaTransformer2DModel",  # its blocks have a convolution, so only their attention
        pytest.param("Flux2Transformer2DModel", marks=on_request),
        pytest.param("LTXVideoTransformer3DModel", marks=on_request),
    ],
)
def test_model_compiles_and_matches(name):
    found = outcome(name)
    assert found["compiled_blocks"] == found["blocks"] > 0 and found["difference"] < 2e-4


def test_block_reads_a_cache_of_keys_that_an_uncompiled_step_has_filled():
    plain, arguments = denoisers.build("QwenImage21Transformer2DModel")
    ours = warmstart.compile(copy.deepcopy(plain))
    caches = {model: QwenImage21KVCache(2) for model in (ours, plain)}
    for mode, sign in (("extract", 1), ("cached", 1), ("extract", -1), ("cached", 1)):
        given = arguments() | {"kv_cache_mode": mode}
        given["encoder_hidden_states"] = sign * given["encoder_hidden_states"]
        with torch.no_grad():
            results = [model(**given | {"kv_cache": caches[model]}).sample for model in caches]
        assert error(*results) < 2e-4
        report = process.engine()._states[ours].report
        assert report.compiled_blocks == 2 * (mode == "cached"), report.uncompiled


def _wide_model(device):
    """Only large layers are narrowed."""
    settings = {"num_attention_heads": 32, "ffn_dim": 512}
    model, arguments = denoisers.build("WanTransformer3DModel", **settings)
    given = {name: value.to(device) for name, value in arguments().items()}
    return model.to(device), torch.no_grad()(lambda model: model(**given).sample)


@pytest.mark.parametrize("precision", ["int8", pytest.param("fp8", marks=pytest.mark.gpu)])
def test_precision_narrows_large_layers_with_their_loras(device, precision):
    if (precision, device) == ("fp8", "cpu"):
        pytest.skip("it needs a GPU")
    plain, call = _wide_model(device)
    ours = warmstart.compile(copy.deepcopy(plain), precision=precision)
    before = call(plain)
    assert 1e-4 < error(call(ours), before) < 0.06
    report = process.engine()._states[ours].report
    size = report.copy_bytes
    assert 0 < size < 0.3 * sum(weight.nbytes for weight in plain.blocks.parameters())
    for model in (ours, plain):
        torch.manual_seed(0)
        config = LoraConfig(r=2, lora_alpha=32, target_modules=["to_v"], init_lora_weights=False)
        model.add_adapter(config)
    assert 4 * error(call(ours), call(plain)) < error(call(plain), before)
    assert report.copy_bytes == size


def test_precision_that_the_device_lacks_is_the_default_and_says_so():
    plain, arguments = denoisers.build("MiniMaxMusic3RVQDepthDecoder")
    ours = warmstart.compile(copy.deepcopy(plain), precision="fp8")
    with torch.no_grad():
        assert error(ours(**arguments()), plain(**arguments())) < 2e-4
    said = "the precision is the default, not fp8: it needs an NVIDIA GPU."
    assert any(said in message for message in warmstart.snapshot()["messages"])
    with pytest.raises(ValueError, match="precision is 'fp4'"):
        warmstart.compile(plain, precision="fp4")
