"""What the engine is lent from a dynamic model computes as its layers do, in each format."""

from unittest import mock

import pytest
import torch
from comfy.model_patcher import ModelPatcher

from plugin.nodes.comfyui.compat import capabilities
from plugin.nodes.weights import formats
from support.simulated.layers import Loaded
from support.simulated.vram import RAM, WeightRange
from warmstart.model.classes import Classes
from warmstart.model.structure import Structure
from warmstart.weights.formats import tensors_of

each_format = pytest.mark.parametrize("stored", [None, "scaled", "scaled_full", "convrot", "mxfp8"])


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


def test_trial_of_a_format_does_not_log_that_fp8_failed(monkeypatch, caplog):
    product = mock.Mock(side_effect=NotImplementedError("not on a CPU"))
    monkeypatch.setattr("comfy_kitchen.tensor.fp8._fp8_scaled_mm", product)
    monkeypatch.setattr(capabilities, "_verdicts", {})
    model = Loaded("scaled")
    assert formats.arithmetic_of(model.layers[1], torch.float32) is formats.Arithmetic.ROUNDED
    assert product.called and "not on a CPU" not in caplog.text
    model.layers[1](model.x)
    assert "not on a CPU" in caplog.text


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
