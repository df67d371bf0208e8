"""What the engine is lent from a dynamic model computes as its layers do, in each format."""

import comfy.ops
import pytest
import torch
from comfy.model_patcher import ModelPatcher, ModelPatcherDynamic
from comfy.weight_adapter.lora import LoRAAdapter
from torch import nn

from plugin.nodes.comfyui.compat import capabilities
from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host import ComfyHost
from support.comfyui.workflows import error
from support.seeded import quantised
from support.simulated.vram import CARD, RAM, WeightRange, in_ram, layers_with_weights
from warmstart.model.classes import Classes
from warmstart.model.structure import Structure
from warmstart.weights.formats import rebuilt, tensors_of

WIDTH = 256
each_format = pytest.mark.parametrize("stored", [None, "scaled", "scaled_full", "convrot", "mxfp8"])


class Loaded:
    """Four linear layers, two of them with a LoRA."""

    def __init__(self, stored=None, narrowed_to=None, kind=ModelPatcherDynamic):
        torch.manual_seed(0)
        with layers_with_weights():
            layers = nn.Sequential(*(comfy.ops.manual_cast.Linear(WIDTH, WIDTH) for _ in range(4)))
        for weight in layers.requires_grad_(False).parameters():
            weight.normal_(std=WIDTH**-0.5)
        self.layers = quantised.convert(layers, stored) if stored else layers
        for layer in self.layers:
            if stored:
                layer.factory_kwargs["device"] = RAM
            file = {name: in_ram(tensor) for name, tensor in layer.state_dict().items()}
            layer.load_state_dict(file, assign=True)
            layer.weight_comfy_model_dtype = narrowed_to  # as the loader's `weight_dtype` does
        self.tolerance = 2e-2 if stored == "scaled" else 1e-5  # a last bit can flip a rounding
        root = nn.ModuleDict({"layers": self.layers})
        self.patcher = kind(root, CARD, RAM)
        self.lora = LoRAAdapter(set(), (*torch.randn(2, WIDTH, WIDTH) / 16, *[None] * 4))
        self.patcher.add_patches({f"layers.{n}.weight": self.lora for n in (0, 2)}, 0.7)
        self.patcher.partially_load(CARD, extra_memory=0.1)  # which dynamic VRAM ignores
        self.host = ComfyHost(self.patcher, torch.float32, Progress(None))
        self.structure = Structure(self.layers, self.host, Classes(self.host))
        self.x = torch.randn(3, WIDTH)

    def check(self, weights):
        result = self.structure.twin(weights)(self.x)
        assert error(result, self.layers(self.x)) < self.tolerance
        if not hasattr(self.layers[0], "quant_format"):
            exact = self.x
            for number, layer in enumerate(self.layers):
                change = 0.7 * (number in (0, 2)) * torch.mm(*self.lora.weights[:2])
                exact = exact @ (layer.weight.to(CARD) + change).T + layer.bias.to(CARD)
            assert error(result, exact) < 1e-5

    def check_streaming(self):
        with self.host.weights.lend(self.structure.slots) as lent:
            private = rebuilt(lent, [tensor.clone() for tensor in tensors_of(lent)])
        assert not any(hasattr(layer, "_prefetch") for layer in self.layers)
        self.check(private)


@each_format
def test_pinned_weights_are_read_where_they_lie(turned_off, stored):
    model = Loaded(stored)
    with model.host.weights.hold():
        held = model.host.weights.in_place(model.structure.slots)
        model.check(held)
    inside = range(model.layers[0]._v[1], sum(model.layers[-1]._v[1:]))
    assert all(tensor.data_ptr() in inside for tensor in tensors_of(held) if tensor.numel() > 1)
    assert not turned_off()


@each_format
def test_streamed_weights_have_their_lora(card, turned_off, stored):
    model = Loaded(stored)
    card.resize(0)
    with model.host.weights.hold() as epoch:
        assert epoch is None
        model.check_streaming()
    assert not turned_off()


@pytest.mark.parametrize("stored", [None, "convrot"])
def test_weights_that_are_offloaded_without_dynamic_vram_have_their_lora(turned_off, stored):
    model = Loaded(stored, kind=ModelPatcher)
    assert all(layer.weight.device == RAM for layer in model.layers)
    model.check_streaming()
    assert not turned_off()


def test_first_cast_of_a_lora_on_narrower_weights_turns_nothing_off(turned_off):
    model = Loaded(narrowed_to=torch.float8_e4m3fn)
    with model.host.weights.lend(model.structure.slots):
        assert not turned_off()


@pytest.mark.parametrize("method", ["unpin", "set_watermark", "free_memory", "set_watermark_limit"])
def test_failure_in_the_pages_library_does_not_end_the_job(monkeypatch, method):
    def fail(*_):
        raise RuntimeError(f"VBAR {method} failed")

    model = Loaded()
    weights, slots, twin = model.host.weights, model.structure.slots, model.structure.twin
    with weights.hold():
        expected = twin(weights.in_place(slots))(model.x)
    with monkeypatch.context() as patch:
        patch.setattr(WeightRange, method, fail)
        with weights.hold(), weights.streaming(), weights.lend(slots) as lent:
            assert torch.equal(twin(lent)(model.x), expected)
    assert any(method in reason for reason in capabilities.off.values())
    assert not any(hasattr(layer, "_prefetch") for layer in model.layers)


def test_what_later_releases_keep_on_a_block_is_no_part_of_its_key():
    model = Loaded()
    vars(model.layers).update(_v_block=model.layers[0]._v, _v_block_faulted=True, _comfy_graph={})
    assert not model.structure.changed()
    assert Structure(model.layers, model.host, Classes(model.host)).key == model.structure.key
