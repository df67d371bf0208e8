import comfy.model_patcher
import comfy.ops
import pytest
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock, Upsample

from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host import ComfyHost, unet_rewrites
from support.toys import Session
from warmstart.base.errors import Unsupported
from warmstart.host.weights import Slot
from warmstart.model.classes import Classes
from warmstart.model.families import Family
from warmstart.model.structure import Structure
from warmstart.runtime.engine import Engine

CPU = torch.device("cpu")


HOST = ComfyHost(
    comfy.model_patcher.ModelPatcher(torch.nn.Identity(), CPU, CPU), torch.float32, Progress(None)
)


def slots(layer):
    return [Slot(layer, "weight"), Slot(layer, "bias")]


def lend(layer):
    with HOST.weights.lend(slots(layer)) as tensors:
        return tensors[0]


def in_place(layer):
    return HOST.weights.in_place(slots(layer))


def linear(dtype=torch.float32):
    layer = comfy.ops.manual_cast.Linear(4, 4, dtype=dtype).requires_grad_(False)
    layer.weight.fill_(1)
    return layer


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_loaded_weight_is_held_as_it_is_stored(dtype):
    layer = linear(dtype)
    assert in_place(layer)[0] is layer.weight
    assert lend(layer).dtype == torch.float32


def test_weight_patched_on_each_call_is_lent_patched_and_for_one_call():
    layer = linear()
    layer.weight_function = [lambda weight: weight.mul_(3)]
    assert in_place(layer) is None
    assert (lend(layer).mean(), layer.weight.mean()) == (3, 1)


def test_weight_that_needs_a_cast_is_held_as_it_is_stored():
    layer = linear(torch.float16)
    assert in_place(layer)[0] is layer.weight
    assert lend(layer).dtype == HOST.weights.used_as(slots(layer)[0]) == torch.float32


def test_norm_of_another_type_is_held_as_a_copy():
    norm = comfy.ops.manual_cast.LayerNorm(4, dtype=torch.float16).requires_grad_(False)
    assert in_place(norm)[0].dtype == torch.float32 and norm.weight.dtype == torch.float16
    assert HOST.weights.moves_between_runs(slots(norm)[0], in_place(norm)[0])


def test_only_layers_whose_arithmetic_is_unknown_are_called_out_to():
    class Linear(comfy.ops.manual_cast.Linear):
        pass

    fast = comfy.ops.fp8_ops.Linear(4, 4)
    assert [HOST.layers.is_opaque(layer) for layer in (linear(), fast, Linear(4, 4))] == [0, 0, 1]
    fast.register_forward_hook(print)
    assert fast in Structure(torch.nn.Sequential(fast), HOST, Classes(HOST), split=True).callouts


def test_changed_internals_are_a_reason_to_run_eagerly(monkeypatch):
    lend(linear())
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda *args, **kwargs: (1, 2, 3))
    with pytest.raises(Unsupported, match=r"ComfyUI .* does not work as expected"):
        lend(linear())


class Convolving(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = ResBlock(32, 8, 0, operations=comfy.ops.manual_cast)
        self.up = Upsample(32, True, operations=comfy.ops.manual_cast)
        for weight in self.eval().requires_grad_(False).parameters():
            weight.normal_(std=0.1)

    def forward(self, x, time):
        return self.up(self.block(x, time))


@pytest.mark.parametrize("precision", ["default", "fp8"])
@torch.inference_mode()
def test_weights_written_during_a_run_take_effect(tmp_path, precision):
    net, inputs = Convolving(), (torch.randn(1, 32, 4, 6), torch.randn(1, 8))
    patcher = comfy.model_patcher.ModelPatcher(net, CPU, CPU)
    host = ComfyHost(patcher, torch.float32, Progress(None))
    family = Family("UNet", (torch.nn.Identity,), unet_rewrites.ALL, replayable=True)
    with Session(Engine(tmp_path), net, host=host, family=family, precision=precision) as step:
        for write in (
            lambda: None,
            net.block.in_layers[2].weight.data.neg_,
            net.up.conv.weight.data.neg_,
            lambda: net.load_state_dict(Convolving().state_dict()),
        ):
            write()
            torch.testing.assert_close(step(*inputs), net(*inputs), rtol=1e-4, atol=1e-4)
            assert step.counted["kernel_calls"] == 2 and step.report.copy_bytes > 0
