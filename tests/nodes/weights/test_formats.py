"""Each quantised layer of ComfyUI's is read as the format that computes what the layer does."""

import dataclasses

import comfy.model_patcher
import comfy.ops
import comfy.quant_ops
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host import ComfyHost
from plugin.nodes.weights import formats
from support.comfyui.workflows import error
from support.seeded import quantised
from warmstart.host.weights import Slot
from warmstart.weights.formats import Dense, Fp8, Hosted, Int8, PackedLinear, Route

CPU, WIDTH = torch.device("cpu"), 256


@pytest.fixture(autouse=True)
def as_in_a_job(monkeypatch):
    monkeypatch.setattr(formats.capabilities, "_verdicts", {})
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def layer_in(stored):
    return quantised.convert(nn.Sequential(nn.Linear(WIDTH, 32)), stored)[0]


def host_in(dtype):
    patcher = comfy.model_patcher.ModelPatcher(nn.Identity(), CPU, CPU)
    return ComfyHost(patcher, dtype, Progress(None))


def read(layer, dtype=torch.float32, lent=False):
    """Its weight, once that is seen to give the layer's result, alone and after an activation."""
    slots, x = [Slot(layer, "weight"), Slot(layer, "bias")], torch.randn(2, 5, WIDTH, dtype=dtype)
    x[0, 0, :4] = 100  # beyond an input scale's range
    host = host_in(dtype)
    with host.weights.lend(slots) as borrowed:
        weight, bias = borrowed if lent else host.weights.in_place(slots)
        twin = PackedLinear(weight, bias, (32, WIDTH))
        limit = 1e-3 if dtype == torch.float32 else 1e-2
        assert error(twin(x), layer(x.clone())) < limit
        fused = comfy.ops.linear_input_act(layer, x, "gelu_tanh")
        assert error(twin(F.gelu(x, approximate="tanh")), fused) < limit
    return weight


@pytest.mark.parametrize("lent", [False, True])
@pytest.mark.parametrize(
    ("stored", "kind", "route"),
    [
        ("scaled", Fp8, Route.TRACED),
        ("scaled_full", Fp8, Route.UNPACKED),
        ("int8", Int8, Route.TRACED),
        ("convrot", Int8, Route.TRACED),
        ("nvfp4", Hosted, Route.HOST),
        ("mxfp8", Hosted, Route.HOST),
        ("w4a4", Hosted, Route.HOST),
    ],
)
def test_layer_is_read_with_no_copy_of_its_weight(stored, kind, route, lent):
    layer = layer_in(stored)
    weight = read(layer, lent=lent)
    assert (type(weight), weight.route) == (kind, route)
    assert all(tensor.data_ptr() == layer.weight.data_ptr() for tensor in weight.tensors()[:1])
    if kind is not Hosted:
        assert error(weight.dequantize(torch.float32), layer.weight.dequantize()) < 1e-6


@pytest.mark.parametrize("stored", ["scaled", "convrot"])
def test_another_compute_type_leaves_only_the_weight_quantised(stored):
    layer = layer_in(stored)
    layer.comfy_force_cast_weights = True  # as ModelComputeDtype sets it
    assert not read(layer, torch.bfloat16).rounds_input


def test_fp8_without_an_input_scale_and_fast_fp8_are_rounded_at_a_scale_of_one():
    scaled, fast = layer_in("scaled"), comfy.ops.fp8_ops.Linear(WIDTH, 32).requires_grad_(False)
    del scaled.input_scale
    fast.weight = nn.Parameter(torch.randn(32, WIDTH).to(torch.float8_e4m3fn), False)
    fast.bias.normal_()
    assert read(scaled).input_scale == read(fast).input_scale == 1


def test_unquantised_layer_of_a_mixed_file_is_a_plain_tensor():
    layer = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32).Linear(WIDTH, 32)
    layer.load_state_dict(nn.Linear(WIDTH, 32).state_dict())
    assert read(layer) is layer.weight
    assert type(read(layer, torch.bfloat16)) is Dense


def test_layer_with_a_function_on_its_weight_fetches_that_itself():
    layer = layer_in("convrot")
    layer.weight_function = [torch.neg]
    host = host_in(torch.float32)
    assert host.weights.in_place([Slot(layer, "weight")]) is None
    assert read(layer, lent=True).route is Route.HOST


def test_known_layout_with_other_arithmetic_stays_with_comfyui(monkeypatch):
    layer = layer_in("scaled")
    own = type(layer)._forward
    monkeypatch.setattr(type(layer), "_forward", lambda *args: own(*args) * 1.01)
    assert type(read(layer)) is Hosted


def test_layout_that_does_not_exist_yet_stays_with_comfyui():
    class Negated(comfy.quant_ops.QuantizedLayout):
        Params = comfy.quant_ops.TensorCoreFP8Layout.Params
        dequantize = classmethod(lambda _, data, params: -data * params.scale)

    comfy.quant_ops.register_layout_class("Negated", Negated)
    layer = layer_in("scaled_full")
    params = dataclasses.replace(layer.weight.params)
    weight = comfy.quant_ops.QuantizedTensor(torch.randn(32, WIDTH), "Negated", params)
    layer.weight = nn.Parameter(weight, False)
    assert type(read(layer)) is Hosted
