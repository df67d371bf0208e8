"""Units that stream get their own weights, in any order and whatever changes meanwhile."""

import math
import pkgutil
import random
import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType, SimpleNamespace
from unittest import mock

import comfy.ops
import psutil
import pytest
import torch
from comfy.model_patcher import ModelPatcher, ModelPatcherDynamic
from comfy.weight_adapter.lokr import LoKrAdapter
from comfy.weight_adapter.lora import LoRAAdapter
from torch import nn

from plugin.nodes.comfyui import compat
from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.comfyui.services import services
from plugin.nodes.host import ComfyHost
from plugin.nodes.weights import offloaded
from support import PACK_FOLDER
from support.comfyui.workflows import error
from support.seeded.quantised import gguf_bytes
from support.simulated.layers import WIDTH, Loaded
from support.simulated.vram import CARD, RAM, in_ram
from warmstart.model.classes import Classes
from warmstart.model.structure import Structure
from warmstart.runtime.blocks import Unit
from warmstart.runtime.streaming import Streamer
from warmstart.weights.ring import BUFFERS

COUNT, FP8 = 2 * BUFFERS + 1, torch.float8_e4m3fn
each_patcher = pytest.mark.parametrize("kind", [ModelPatcherDynamic, ModelPatcher])


class Streamed:
    """Each layer is a unit."""

    def __init__(self, layers, host):
        host.memory.free = lambda: 2**30  # for buffers, but not for pages
        self.x, self.layers, classes = torch.randn(3, WIDTH), layers, Classes(host)
        self.units = [Unit(Structure(nn.Sequential(it), host, classes), classes) for it in layers]
        self._plan, self.streamer = SimpleNamespace(token=0, units=self.units), Streamer(host)

    @contextmanager
    def step(self):
        with ExitStack() as stack:
            self.streamer.begin_step(self._plan, stack, fits=False)
            yield

    def call(self, number):
        with self.streamer.lend(self.units[number]) as bound:
            return None if bound is None else bound.twin(self.x)

    def check(self, order=range(COUNT), expected=None):
        with self.step():
            for number in order:
                wanted = expected[number] if expected else self.layers[number](self.x)
                assert error(self.call(number), wanted) < 1e-5


def streamed(card, stored=None, kind=ModelPatcherDynamic, **settings):
    card.resize(0)
    model = Loaded(stored, kind=kind, count=COUNT, **settings)
    units = Streamed(model.layers, model.host)
    units.model = model
    return units


def more_patches():
    """A LoRA on some rows, a patch that is none, and one on a bias alone."""
    factors = torch.randn(16, 4), torch.randn(4, WIDTH) / 16
    kron = torch.randn(16, 16), torch.randn(16, 16) / 64
    return {
        ("layers.0.weight", (0, 8, 16)): LoRAAdapter(set(), (*factors, 2.0, None, None, None)),
        "layers.2.weight": LoKrAdapter(set(), (*kron, *[None] * 7)),
        "layers.3.bias": (torch.randn(WIDTH),),
    }


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        *((ModelPatcher, stored) for stored in (FP8, "scaled_full", "convrot", "mxfp8")),
        *((ModelPatcherDynamic, stored) for stored in (FP8, "scaled_full", "mxfp8")),
    ],
)
@pytest.mark.parametrize("pinnable", [0, math.inf])
def test_lora_that_comfyui_leaves_unrounded_streams_beside_its_weight(
    card, turned_off, kind, stored, pinnable
):
    card.pinnable = pinnable
    units = streamed(card, stored, kind, patches=more_patches())
    expected = [layer(units.x) for layer in units.layers]
    for _ in range(2):
        units.check(expected=expected)
    before = card.counted.copy()
    units.check(random.Random(0).choices(range(COUNT), k=2 * COUNT), expected)
    assert card.counted == before
    lora_bytes = sum(factor.nbytes for factor in units.model.lora.weights[:2])
    assert units.streamer.bytes < COUNT * WIDTH**2 * 1.1 + 4.1 * lora_bytes and not turned_off()


def test_lora_is_not_rounded_into_weights_that_the_loader_narrows(card):
    units = streamed(card, narrowed_to=FP8)
    for _ in range(2):
        units.check()


@pytest.mark.parametrize(
    ("kind", "stored"),
    [(ModelPatcher, None), (ModelPatcherDynamic, None), (ModelPatcherDynamic, "convrot")],
)
def test_streamed_layers_compute_as_resident_ones_in_any_order(card, turned_off, kind, stored):
    resident = Loaded(stored, kind=kind, count=COUNT)
    resident.patcher.partially_load(CARD, extra_memory=2**30)
    x = torch.randn(3, WIDTH)
    expected = [[layer(x), layer(x)][1] for layer in resident.layers]  # once a LoRA is rounded
    units, shuffled = streamed(card, stored, kind), random.Random(0)
    units.x = x
    for _ in range(2):
        units.check(expected=expected)
    merges = card.counted["merges"]
    for _ in range(4):
        units.check(shuffled.choices(range(COUNT), k=COUNT), expected)
    assert card.counted["merges"] == merges and not turned_off()


def test_next_units_are_uploaded_ahead_also_across_the_end_of_a_step(card, monkeypatch):
    units, uploads = streamed(card), []
    for _ in range(2):
        units.check(range(COUNT - 1))
    own = Streamer._upload
    monkeypatch.setattr(Streamer, "_upload", lambda *a: (uploads.append(a[2].unit), own(*a)))
    with units.step():
        for number in range(COUNT - 1):
            units.call(number)
            assert uploads.pop() is units.units[(number + 2) % (COUNT - 1)] and not uploads


def test_unit_inside_another_does_not_overwrite_its_buffer(card):
    units = streamed(card)
    for _ in range(2):
        units.check()
    with units.step(), units.streamer.lend(units.units[0]) as outer:
        inner = [units.call(number) for number in range(1, COUNT)]
        assert error(outer.twin(units.x), units.layers[0](units.x)) < 1e-5
    assert [result is None for result in inner] == [n % BUFFERS == 0 for n in range(1, COUNT)]


def test_one_buffer_serves_where_activations_fill_the_card(card):
    units, places = streamed(card), set()
    units.model.host.memory.step_bytes = 2**32
    for _ in range(2):
        units.check()
    with units.step():
        for unit in units.units:
            with units.streamer.lend(unit) as bound:
                places.add(bound.given[0].data_ptr())
    assert len(places) == 1


def test_write_to_an_offloaded_weight_reaches_its_merged_copy(card):
    units = streamed(card, kind=ModelPatcher)
    for layer in units.layers:  # so that torch owns it, as it does what ComfyUI has offloaded
        layer.bias = nn.Parameter(layer.bias.to(CARD, copy=True), requires_grad=False)
    for _ in range(3):
        units.check()
        for layer in units.layers:
            layer.bias.mul_(2)


def test_offloaded_layer_with_a_lora_is_left_to_comfyui_if_ram_is_short(card, monkeypatch):
    units, ram = streamed(card, kind=ModelPatcher), psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ram._replace(available=ram.total // 8))
    with units.step():
        assert [units.call(number) is None for number in (0, 1)] == [True, False]


@each_patcher
def test_function_of_another_node_keeps_a_layer_with_comfyui(card, kind):
    units = streamed(card, kind=kind)
    units.layers[0].weight_function = [*units.layers[0].weight_function, torch.neg]
    with units.step():
        assert units.call(0) is None


def test_layer_that_the_model_has_prefetched_is_left_to_comfyui(card):
    card.pinnable = 0
    units = streamed(card)
    for _ in range(2):
        units.check()
    comfy.ops.cast_modules_with_vbar([units.layers[0]], None, CARD, None, False)
    with units.step():
        assert units.call(0) is None
    compat.end_prefetch([units.layers[0]])
    units.check()


def test_slot_that_was_emptied_between_two_steps_is_filled_again(card):
    units = streamed(card)
    card.resize(2**30)
    units.check()
    expected = [layer(units.x) for layer in units.layers]
    for layer in units.layers:  # as a load of another clone does
        layer._v_weight.zero_()
        layer._v_signature = None
    units.check(expected=expected)


def test_no_layer_can_take_a_pin_that_we_upload_from(card):
    units = streamed(card)
    units.check()
    buckets = units.layers[0]._pin_state["weights"][5].values()
    assert card.pinned_bytes and not any(entry[-1] for bucket in buckets for entry in bucket)


def test_unloaded_model_leaves_its_pinned_ram_to_the_next(card, monkeypatch):
    units, pinned = streamed(card, kind=ModelPatcher), set()
    monkeypatch.setattr(offloaded, "can_watch", lambda _: True)
    monkeypatch.setattr(offloaded.mm, "pin_memory", lambda part: not pinned.add(id(part)))
    monkeypatch.setattr(offloaded.mm, "unpin_memory", lambda part: pinned.discard(id(part)))
    units.check()
    kept, patcher = services.ram_cache(offloaded.OffloadedLayers), units.model.patcher
    kept.trim()
    assert len(pinned) == COUNT
    patcher.detach()
    kept.trim()
    assert not pinned


@contextmanager
def without(path):
    """For our code alone. ComfyUI itself still has it."""

    def refuse(*args, **kwargs):
        if sys._getframe(1).f_globals["__name__"].startswith("plugin."):
            raise TypeError(f"{path} takes other arguments")
        return own(*args, **kwargs)

    own = pkgutil.resolve_name(path)
    with mock.patch(path, refuse):
        yield


@pytest.mark.parametrize(
    "name",
    [
        "comfy.memory_management.interpret_gathered_like",
        "comfy.memory_management.tensors_to_geometries",
        "comfy.model_management.cast_to_gathered",
        "comfy.pinned_memory.get_pin",
        "comfy.pinned_memory.pin_memory",
    ],
)
def test_only_streaming_goes_off_without_a_name_that_it_needs(card, turned_off, name):
    units = streamed(card, "scaled")
    with without(name), units.step():
        assert units.call(0) is None
    assert turned_off() == {"STREAMING"}
    units.model.check_streaming()


@pytest.mark.skipif(not (PACK_FOLDER / "ComfyUI-GGUF").exists(), reason="needs the pack")
def test_gguf_layers_stream_with_their_lora_beside_them(card, turned_off, monkeypatch):
    import gguf

    pack = ModuleType("gguf_pack")
    pack.__path__ = [str(PACK_FOLDER / "ComfyUI-GGUF")]
    monkeypatch.setitem(sys.modules, pack.__name__, pack)
    ops, layers = import_module("gguf_pack.ops"), nn.ModuleList()
    for number, name in zip(range(COUNT), ["Q8_0", "Q4_K", "Q5_1"] * COUNT, strict=False):
        shape, kind = torch.Size((WIDTH, WIDTH)), gguf.GGMLQuantizationType[name]
        data = in_ram(gguf_bytes(name, shape, torch.Generator().manual_seed(number)))
        lora = LoRAAdapter(set(), (torch.randn(WIDTH, 4), torch.randn(4, WIDTH) / 99, *[None] * 4))
        layers.append(layer := ops.GGMLOps.Linear(WIDTH, WIDTH))
        layer.weight = nn.Parameter(
            ops.GGMLTensor(data, tensor_type=kind, tensor_shape=shape), requires_grad=False
        )
        layer.weight.patches = [([(0.7, lora, 1.0, None, None)], "weight")] * (number % 2)
    patcher = ModelPatcher(layers, CARD, RAM)
    units = Streamed(layers, host := ComfyHost(patcher, torch.float32, Progress(None)))
    for _ in range(2):
        with units.step():
            for number, layer in enumerate(layers):
                assert error(units.call(number), layer(units.x)) < 2e-3
    assert host.weights.in_place(units.units[0].structure.slots) is None and not turned_off()
