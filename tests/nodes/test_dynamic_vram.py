"""Borrowing, skipped loads and quick switches beside ComfyUI's own way, on simulated pages."""

import copy

import comfy.lora
import comfy.model_patcher
import comfy.model_prefetch
import comfy.ops
import pytest
import torch
from comfy.weight_adapter.lora import LoRAAdapter
from torch import nn

from plugin.nodes.comfyui.compat import Capability, capabilities
from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host import ComfyHost
from plugin.nodes.lora.refill import fill_slots
from plugin.nodes.weights.reload import LastLoads, Loading
from support import pages, quantised
from support.workflows import error
from warmstart.base.options import Options
from warmstart.model.classes import Classes
from warmstart.model.families import Family
from warmstart.model.structure import Structure
from warmstart.runtime.plan import Plan
from warmstart.weights.formats import tensors_of
from warmstart.weights.pristine import PristineWeights

WIDTH, Patcher = 256, comfy.model_patcher.ModelPatcherDynamic


class Jobs:
    """Loads a small model as a sampler would, with one LoRA after another."""

    def __init__(self, stored=None):
        torch.manual_seed(0)
        layers = nn.Sequential(*(comfy.ops.manual_cast.Linear(WIDTH, WIDTH) for _ in range(4)))
        for weight in layers.requires_grad_(False).parameters():
            weight.normal_(std=WIDTH**-0.5)
        self.layers = quantised.convert(layers, stored) if stored else layers
        self.root = nn.ModuleDict(
            {"layers": self.layers, "small": comfy.ops.manual_cast.LayerNorm(4)}
        )
        self.tolerance = 2e-2 if stored == "scaled" else 1e-5  # a last bit can flip a rounding
        self.base = Patcher(self.root, pages.DEVICE, torch.device("cpu"))
        self.lora = LoRAAdapter(set(), (*torch.randn(2, WIDTH, WIDTH) / 16, *[None] * 4))
        self.x, self.loads, self.pristine = torch.randn(3, WIDTH), LastLoads(), PristineWeights()

    def load(self, strength):
        self.patcher = self.base.clone()
        self.patcher.add_patches({f"layers.{n}.weight": self.lora for n in (0, 2)}, strength)
        self.host = ComfyHost(self.patcher, torch.float32, Progress(None))
        with Loading(self.patcher, self.loads, Options(), self._refill).active():
            self.patcher.partially_load(pages.DEVICE)
        if last := self.loads.get(self.root):
            last.plan = last.plan or Plan(self.layers, Family(), self.host)

    def _refill(self, stale):
        fill_slots(self.patcher, stale, self.host, self.pristine, keep=False)

    def ours(self):
        structure = Structure(self.layers, self.host, Classes(self.host))
        with self.host.weights.hold() as epoch:
            self.held = epoch and self.host.weights.in_place(structure.slots)
            if self.held:
                return structure.twin(self.held)(self.x)
            with self.host.weights.lend(structure.slots) as lent:
                return structure.twin(lent)(self.x)

    def check(self, *strengths):
        """Against a model that never met us."""
        for strength in strengths:
            self.load(strength)
            result = self.ours()
            assert not any(hasattr(layer, "_prefetch") for layer in self.layers)
            assert error(result, self.layers(self.x)) < self.tolerance
            if not hasattr(self.layers[0], "quant_format"):
                exact = copy.deepcopy(self.x)
                for number, layer in enumerate(self.layers):
                    change = strength * (number in (0, 2)) * torch.mm(*self.lora.weights[:2])
                    exact = exact @ (layer.weight + change).T + layer.bias
                assert error(result, exact) < 1e-5


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    pages.simulate(monkeypatch)
    monkeypatch.setattr(capabilities, "off", {})
    monkeypatch.setattr(capabilities, "_confirmed", set())
    with torch.inference_mode():
        yield


def extend_load(monkeypatch, more):
    """Returns a list that gets an item for each full load."""
    own, loads = Patcher.load, []

    def load(self, *args, **kwargs):
        loads.append(own(self, *args, **kwargs))
        more(self)

    load.__module__ = own.__module__
    monkeypatch.setattr(Patcher, "load", load)
    return loads


@pytest.mark.parametrize("stored", [None, "scaled", "scaled_full", "convrot", "mxfp8"])
def test_loads_are_skipped_once_one_was_seen_to_change_nothing_more(monkeypatch, stored):
    jobs, loads = Jobs(stored), extend_load(monkeypatch, lambda _: None)
    jobs.check(0.5, 1.0)
    before = len(loads)
    jobs.check(-1.0, 0.3, 0.5)
    assert (len(loads), capabilities.off) == (before, {})
    inside = range(jobs.layers[0]._v[1], sum(jobs.layers[-1]._v[1:]))
    assert all(t.data_ptr() in inside for t in tensors_of(jobs.held) if t.numel() > 1)


@pytest.mark.parametrize("stored", [None, "scaled", "scaled_full", "convrot", "mxfp8"])
def test_streamed_weights_have_their_lora(stored):
    jobs = Jobs(stored)
    jobs.load(0.7)
    jobs.root.dynamic_vbars[pages.DEVICE].set_watermark(0)
    assert error(jobs.ours(), jobs.layers(jobs.x)) < jobs.tolerance
    assert not jobs.held and not capabilities.off


@pytest.mark.parametrize(
    "more",
    [
        lambda patcher: setattr(patcher.model.layers[1], "_v_note", str(patcher.patches_uuid)),
        lambda patcher: patcher.model.dynamic_vbars[pages.DEVICE].set_watermark_limit(0),
    ],
    ids=["state", "call"],
)
def test_load_that_does_more_is_never_skipped(monkeypatch, more):
    jobs, loads = Jobs(), extend_load(monkeypatch, more)
    jobs.check(0.5, 1.0, 0.2)
    before = len(loads)
    jobs.check(-1.0)
    assert len(loads) > before and set(capabilities.off) == {Capability.SKIPPING}


def test_write_to_a_small_weight_lasts_until_the_next_load_and_a_read_costs_no_load(monkeypatch):
    jobs, loads = Jobs(), extend_load(monkeypatch, lambda _: None)
    jobs.root.small.weight.fill_(1)
    jobs.check(0.5, 1.0, 0.2)
    before = len(loads)
    jobs.root.small.weight.data_ptr()  # as a Triton kernel would
    jobs.check(0.3)
    assert len(loads) == before
    jobs.root.small.weight.data.neg_()
    jobs.check(0.4)
    assert jobs.root.small.weight.tolist() == [1] * 4


def test_first_cast_of_a_lora_on_narrower_weights_turns_nothing_off():
    jobs = Jobs()
    for layer in jobs.layers:
        layer.weight_comfy_model_dtype = torch.float8_e4m3fn  # as the loader's `weight_dtype` does
    jobs.load(1.0)
    with jobs.host.weights.lend(Structure(jobs.layers, jobs.host, Classes(jobs.host)).slots):
        assert not capabilities.off


def test_merge_with_other_arithmetic_is_left_to_comfyui(monkeypatch):
    jobs, own = Jobs(), comfy.model_patcher.LowVramPatch.__call__
    monkeypatch.setattr(comfy.model_patcher.LowVramPatch, "__call__", lambda *a: own(*a) + 1e-8)
    jobs.check(0.5, 1.0, 0.2)
    assert set(capabilities.off) == {Capability.SWITCHING}


def test_slot_whose_merge_failed_is_not_taken_for_filled(monkeypatch):
    jobs, own = Jobs(), comfy.model_patcher.LowVramPatch.__call__
    failures = [RuntimeError("CUDA error: invalid argument")]

    def fail_once(*args):
        if failures:
            raise failures.pop()
        return own(*args)

    monkeypatch.setattr(comfy.model_patcher.LowVramPatch, "__call__", fail_once)
    jobs.check(0.5, 1.0)
    assert not failures and len(capabilities.off) == 1


@pytest.mark.parametrize("change", [lambda *_: None, lambda: None], ids=["silent", "arguments"])
def test_without_block_uploads_layers_arrive_one_by_one(monkeypatch, change):
    monkeypatch.setattr(comfy.model_prefetch, "cleanup_prefetched_modules", change)
    jobs = Jobs()
    jobs.check(0.5, 1.0)
    assert jobs.held and set(capabilities.off) == {Capability.BLOCK_UPLOADS}


@pytest.mark.parametrize("method", ["unpin", "set_watermark", "free_memory", "set_watermark_limit"])
def test_failure_in_the_pages_library_does_not_end_the_job(monkeypatch, method):
    def fail(*_):
        raise RuntimeError(f"VBAR {method} failed")

    jobs = Jobs()
    jobs.check(0.5)
    expected = jobs.ours()
    monkeypatch.setattr(pages.Pages, method, fail)
    structure = Structure(jobs.layers, jobs.host, Classes(jobs.host))
    with (
        jobs.host.weights.hold(),
        jobs.host.weights.streaming(),
        jobs.host.weights.lend(structure.slots) as lent,
    ):
        assert torch.equal(structure.twin(lent)(jobs.x), expected)
    assert any(method in reason for reason in capabilities.off.values())
    assert not any(hasattr(layer, "_prefetch") for layer in jobs.layers)


def test_what_later_releases_keep_on_a_block_is_no_part_of_its_key():
    jobs = Jobs()
    jobs.load(1.0)
    structure = Structure(jobs.layers, jobs.host, Classes(jobs.host))
    vars(jobs.layers).update(_v_block=jobs.layers[0]._v, _v_block_faulted=True, _comfy_graph={})
    assert not structure.changed()
    assert Structure(jobs.layers, jobs.host, Classes(jobs.host)).key == structure.key
