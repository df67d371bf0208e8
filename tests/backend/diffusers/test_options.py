"""The options that services use, each with its real library. Blocks stay compiled under all."""

import copy
from functools import partial

import diffusers
import gguf
import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

import warmstart
from support.comfyui.workflows import error
from support.marks import on_request
from support.seeded import pipelines
from support.seeded.pipeline_pairs import ATTENTION, Pair
from support.seeded.pipelines import image
from warmstart.diffusers import formats

pytestmark = pytest.mark.usefixtures("traced_engine")

STEPS = {"num_inference_steps": 6, "output_type": "latent"}


def report(pair):
    return pair.report(pair.ours.transformer)


def cast(pipe):
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def offload(kind, device, pipe, **settings):
    settings |= {"num_blocks_per_group": 1} if kind == "block_level" else {}
    pipe.transformer.enable_group_offload(torch.device(device), offload_type=kind, **settings)


def count_plans(monkeypatch):
    from warmstart.runtime import run

    made, plan = [], run.Plan
    monkeypatch.setattr(run, "Plan", lambda *args: made.append(None) or plan(*args))
    return made


def test_layerwise_casting_shares_the_plain_models_code(device, monkeypatch):
    pair = Pair(pipelines.flux, device)
    plain = pair.compare(**STEPS)
    pair.change(cast)
    plans = count_plans(monkeypatch)
    assert error(pair.compare(**STEPS), plain) > 1e-2
    assert (pair.counted["traces"], pair.counted["callouts"], len(plans)) == (0, 0, 1)
    assert pair.ours.transformer.transformer_blocks[0].attn.to_q.weight.itemsize == 1


@on_request
def test_patch_around_a_cast_layer_keeps_its_effect():
    def halve(pipe):
        layer = pipe.transformer.transformer_blocks[0].attn.to_v
        layer.forward = partial(lambda inner, x: inner(x) / 2, layer.forward)

    pair = Pair(pipelines.flux)
    pair.change(cast)
    before = pair.compare()
    pair.change(halve)
    assert error(pair.compare(compiled=False), before) > 1e-3 and pair.counted["compiled_calls"]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("kind", ["block_level", "leaf_level"])
def test_group_offload_before_or_after(device, kind, first, monkeypatch):
    pair = Pair(pipelines.flux, device)
    pair.compare()
    pair.change(partial(offload, kind, device))
    if first:
        warmstart.compile(warmstart.restore(pair.ours))
    plans = count_plans(monkeypatch)
    pair.compare(**STEPS)
    assert (pair.counted["traces"], pair.counted["callouts"], len(plans)) == (0, 0, 1)
    assert all(weight.is_cpu for weight in pair.ours.transformer.parameters())
    before = warmstart.snapshot()["counters"]
    assert torch.equal(image(warmstart.restore(pair.ours)), image(pair.plain))
    assert warmstart.snapshot()["counters"] == before


@pytest.mark.gpu
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("kind", ["block_level", "leaf_level"])
def test_group_offload_with_a_stream_and_casting(kind, first, monkeypatch):
    pair = Pair(pipelines.flux, "cuda")
    pair.change(cast)
    pair.change(partial(offload, kind, "cuda", use_stream=True))
    if first:
        warmstart.compile(warmstart.restore(pair.ours))
    pair.compare(compiled=False, **STEPS)
    assert pair.counted["eager_calls"] == 1  # the step in which diffusers notes the layers' order
    plans = count_plans(monkeypatch)
    pair.compare(seed=1, **STEPS)
    assert pair.counted["compiled_calls"] == 6 * 4 and len(plans) <= 1


@on_request
def test_layers_that_are_offloaded_to_a_disk_fetch_their_own_weights(tmp_path):
    pair = Pair(pipelines.flux)
    for name, pipe in {"ours": pair.ours, "plain": pair.plain}.items():
        offload("leaf_level", "cpu", pipe, offload_to_disk_path=str(tmp_path / name))
    pair.compare(compiled=False)


CACHES = {
    "first block": diffusers.FirstBlockCacheConfig(threshold=1e3),
    "TaylorSeer": diffusers.TaylorSeerCacheConfig(
        disable_cache_before_step=2, taylor_factors_dtype=torch.float32
    ),
    "TaylorSeer by block": diffusers.TaylorSeerCacheConfig(
        disable_cache_before_step=2, taylor_factors_dtype=torch.float32, use_lite_mode=True
    ),
}


@pytest.mark.parametrize("name", CACHES)
def test_cache_keeps_its_effect_and_turning_it_off_compiles_nothing(device, name):
    pair = Pair(pipelines.flux, device)
    exact = pair.compare(**STEPS)
    if name == "TaylorSeer":  # its layers are then below a hook, and have their own too
        pair.change(cast)
        exact = pair.compare(**STEPS)
    pair.change(lambda pipe: pipe.transformer.enable_cache(CACHES[name]))
    assert error(pair.compare(**STEPS), exact) > 1e-2
    if name == "TaylorSeer":  # it wraps each attention, which is then compiled on its own
        assert report(pair).compiled_blocks >= 4 and pair.counted["compiled_calls"] == 6 * 4 + 3 * 4
    else:
        assert pair.counted["traces"] == 0 and pair.counted["compiled_calls"] < 6 * 4
    pair.change(lambda pipe: pipe.transformer.disable_cache())
    assert error(pair.compare(**STEPS), exact) < pair.tolerance
    assert (pair.counted["traces"], pair.counted["compiled_calls"]) == (0, 6 * 4)


def test_approximate_skips_steps_until_it_is_turned_off():
    pair, steps = Pair(pipelines.flux), STEPS | {"num_inference_steps": 20}
    exact = image(pair.plain, **steps)
    warmstart.compile(pair.ours, approximate="medium")
    pair.tolerance, usual = 0.2, pair.tolerance
    assert error(pair.compare(**steps), exact) > usual
    assert (pair.counted["skipped_steps"], pair.counted["compiled_calls"]) == (10, 10 * 4)
    with pytest.raises(ValueError, match="approximate"):
        warmstart.compile(pair.ours, approximate="extreme")
    with pytest.raises(TypeError, match="needs a pipeline"):
        warmstart.compile(pair.ours.transformer, approximate="light")
    warmstart.compile(pair.ours)
    pair.tolerance = usual
    pair.compare(**steps)
    assert pair.counted["skipped_steps"] == 0
    assert torch.equal(image(warmstart.restore(pair.ours), **steps), exact)


def test_torchs_attention_backends_share_one_compile(device):
    pair = Pair(pipelines.flux, device)
    pair.compare()
    for name in ("native", "_native_math"):
        pair.change(lambda pipe, name=name: pipe.transformer.set_attention_backend(name))
        pair.compare()
        assert pair.counted["traces"] == pair.counted["callouts"] == 0
    with attention_dispatch.attention_backend("_native_math"):
        pair.compare()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_another_attention_backend_is_called_from_compiled_code(monkeypatch):
    pair, registry = Pair(pipelines.flux), attention_dispatch._AttentionBackendRegistry
    native = pair.compare()
    pair.change(lambda pipe: pipe.transformer.set_attention_backend("flex"))
    pair.compare(num_inference_steps=1)
    assert report(pair).callouts == {"flex attention": 4}
    monkeypatch.setitem(registry._backends, "flex", lambda value, **_: value / 2)
    assert error(pair.compare(), native) > 1e-2 and pair.counted["traces"] == 0
    pair.change(lambda pipe: pipe.transformer.reset_attention_backend())
    pair.compare()
    assert pair.counted["traces"] == pair.counted["callouts"] == 0
    with attention_dispatch.attention_backend("flex"):
        assert error(pair.compare(compiled=False), native) > 1e-2
    assert list(report(pair).uncompiled) == [
        "flex attention is chosen for all models; use set_attention_backend"
    ]


@pytest.mark.parametrize("what", ["processor", "dispatch", "rotation", "backend"])
def test_patch_to_the_attention_keeps_its_effect(what, monkeypatch):
    source = diffusers.models.transformers.transformer_flux
    table = attention_dispatch._AttentionBackendRegistry._backends
    pair = Pair(pipelines.flux)
    before, call = pair.compare(), FluxAttnProcessor.__call__
    if what == "processor":
        monkeypatch.setattr(FluxAttnProcessor, "__call__", lambda p, a, x, *r: call(p, a, -x, *r))
    elif what == "dispatch":
        monkeypatch.setattr(source, "dispatch_attention_fn", lambda q, k, v, **_: v)
    elif what == "rotation":
        monkeypatch.setattr(source, "apply_rotary_emb", lambda x, *_, **__: x)
    else:
        monkeypatch.setitem(table, "native", lambda value, **_: value)
    assert error(pair.compare(compiled=False), before) > 1e-3
    assert pair.counted["compiled_calls"] == 0


@pytest.mark.parametrize("seen", [True, False])
def test_deleting_the_last_lora_compiles_nothing(seen):
    pair, weights = Pair(pipelines.flux), pipelines.lora(pipelines.flux, 2, ATTENTION)
    plain = pair.compare()
    pair.change(lambda pipe: pipe.load_lora_weights(copy.deepcopy(weights), adapter_name="a"))
    if seen:
        assert error(pair.compare(), plain) > 1e-3
    pair.change(lambda pipe: pipe.delete_adapters("a"))
    if not seen:
        warmstart.compile(pair.ours)
    assert error(pair.compare(), plain) < pair.tolerance and pair.counted["traces"] == 0


@pytest.mark.parametrize(
    "how", ["cast", "leaf_level", "block_level", pytest.param("int8", marks=on_request)]
)
def test_lora_on_weights_that_save_vram_is_called_from_compiled_code(device, how):
    pair, weights = Pair(pipelines.flux, device), pipelines.lora(pipelines.flux, 2, ["proj_mlp"])
    if how == "int8":
        quantise, config = (
            pytest.importorskip("torchao").quantize_,
            _torchao("Int8WeightOnlyConfig"),
        )
        pair.change(lambda pipe: quantise(pipe.transformer, config))
    pair.change(lambda pipe: pipe.load_lora_weights(copy.deepcopy(weights)))
    if how != "int8":
        pair.change(cast if how == "cast" else partial(offload, how, device))
    strong, weak = (pair.compare(joint_attention_kwargs={"scale": scale}) for scale in (4, 0.5))
    assert error(strong, weak) > 1e-2 and pair.counted["traces"] == 0
    assert report(pair).callouts and not report(pair).copy_bytes


def _loaded(folder, device, config):
    """Flux with a transformer that diffusers has quantised while loading it."""
    pipe = pipelines.flux()
    pipe.transformer.save_pretrained(folder)
    settings = {"quantization_config": config, "device_map": device, "torch_dtype": torch.float32}
    pipe.transformer = type(pipe.transformer).from_pretrained(folder, **settings)
    return pipe


def _torchao(name, **settings):
    quantization = pytest.importorskip("torchao.quantization")
    if granularity := settings.pop("by", None):
        settings["granularity"] = getattr(quantization, granularity[0])(*granularity[1:])
    return getattr(quantization, name)(set_inductor_config=False, version=2, **settings)


def _compare_quantised(make, device, *, rounds_input, callouts=False):
    pair = Pair(make, device)
    loss = error(image(pair.plain, **STEPS), image(pipelines.flux().to(device), **STEPS))
    assert loss > 1e-3
    if rounds_input:  # a last bit decides which way a value is rounded
        pair.tolerance = max(pair.tolerance, 1.5 * loss)
    pair.compare(**STEPS)
    assert bool(pair.counted["callouts"]) == callouts
    return pair


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("Int8WeightOnlyConfig", {}, marks=on_request),
        pytest.param("Int8WeightOnlyConfig", {"by": ("PerGroup", 8)}, marks=on_request),
        ("Int8DynamicActivationInt8WeightConfig", {}),
        ("Float8WeightOnlyConfig", {}),
    ],
)
def test_torchao(device, name, settings, tmp_path):
    make = partial(_loaded, tmp_path, device, diffusers.TorchAoConfig(_torchao(name, **settings)))
    pair = _compare_quantised(make, device, rounds_input="Dyn" in name, callouts=bool(settings))
    before = pair.compare()
    pair.change(lambda pipe: pipe.transformer.transformer_blocks[0].attn.to_v.weight.qdata.zero_())
    assert error(pair.compare(), before) > 1e-3


def test_torchao_weight_with_other_fields_keeps_its_own_product(monkeypatch):
    api = pytest.importorskip("torchao.quantization.quant_api")
    config = _torchao("Int8WeightOnlyConfig")

    def make():
        pipe = pipelines.flux()
        api.quantize_(pipe.transformer.single_transformer_blocks, config)
        return pipe

    monkeypatch.setitem(
        formats._TORCHAO, "torchao.quantization.Int8Tensor", lambda _, weight: weight.gone_field
    )
    _compare_quantised(make, "cpu", rounds_input=False, callouts=True)


@pytest.mark.parametrize("by", ["PerTensor", pytest.param("PerRow", marks=on_request)])
def test_torchao_with_products_in_fp8(device, by, monkeypatch):
    api = pytest.importorskip("torchao.quantization.quant_api")
    if device == "cpu":  # torch has the product there too, but torchao asks for a GPU
        monkeypatch.setattr(api, "_check_hardware_support", lambda _: None)
    config = _torchao("Float8DynamicActivationFloat8WeightConfig", by=(by,))

    def make():
        pipe = pipelines.flux().to(device, torch.bfloat16)
        api.quantize_(pipe.transformer.single_transformer_blocks, config)
        return pipe

    pair = _compare_quantised(make, device, rounds_input=True)
    layer = pair.plain.transformer.single_transformer_blocks[0].proj_mlp
    torch.manual_seed(0)
    x = torch.randn(2, 5, 32).mul(torch.rand(2, 5, 1)).to(device, layer.bias.dtype)
    with torch.no_grad():  # other scales for the tokens would be 3% off
        assert error(formats.read(layer, layer.weight).linear(x, layer.bias), layer(x)) < 1.5e-2
    assert formats.read(layer, layer.weight).rounds_input


def test_bitsandbytes_nf4(device, tmp_path, monkeypatch):
    layers = pytest.importorskip("bitsandbytes.nn.modules")
    monkeypatch.setattr(layers, "has_avx512bf16", lambda: False)  # whose product needs wider layers
    # Bitsandbytes runs on a CPU, but diffusers asks for a GPU all the same.
    quantiser = diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer
    monkeypatch.setattr(quantiser, "validate_environment", lambda *_, **__: None)
    config = diffusers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    make = partial(_loaded, tmp_path, device, config)
    _compare_quantised(make, device, rounds_input=False, callouts=True)


@pytest.mark.parametrize(("kind", "offloaded"), [("Q8_0", False), ("Q4_0", True), ("Q5_1", False)])
def test_gguf(device, kind, offloaded, tmp_path):
    model, path = pipelines.flux().transformer, tmp_path / "flux.gguf"
    model.save_config(tmp_path)
    writer, block_type = gguf.GGUFWriter(path, "flux"), gguf.GGMLQuantizationType[kind]
    for name, weight in model.state_dict().items():
        if weight.ndim == 2 and "blocks" in name:
            writer.add_tensor(name, gguf.quantize(weight.numpy(), block_type), raw_dtype=block_type)
        else:
            writer.add_tensor(name, weight.numpy())
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()

    def make():
        pipe, config = pipelines.flux(), diffusers.GGUFQuantizationConfig(torch.float32)
        load = type(model).from_single_file
        pipe.transformer = load(str(path), config=str(tmp_path), quantization_config=config)
        return pipe

    pair = _compare_quantised(make, device, rounds_input=False, callouts=kind == "Q5_1")
    if offloaded:
        pair.change(partial(offload, "leaf_level", device))
        pair.compare()
        assert pair.counted["traces"] == 0
