"""A change of LoRA is merged into the weights that are in VRAM, with ComfyUI's own bits."""

import comfy.cli_args
import comfy.model_patcher
import pytest
import torch

from support.comfyui.jobs import STEPS

Merge = comfy.model_patcher.LowVramPatch


@pytest.mark.parametrize(
    "stored", [None, torch.float8_e4m3fn, "scaled", "scaled_full", "convrot", "mxfp8"], ids=str
)
def test_switch_has_comfyuis_bits_and_needs_no_load(jobs_of, turned_off, monkeypatch, stored):
    monkeypatch.setattr(comfy.cli_args.args, "supports_fp8_compute", stored == "scaled")
    jobs = jobs_of(stored=stored)
    for strength in (0.5, 1.0):  # in the second, our way is tried beside ComfyUI's
        jobs.run(jobs.model(strength, compiled=False))
    for strength in (-0.7, 0.0):
        result = jobs.run(jobs.model(strength, compiled=False))
        assert torch.equal(result.latent, jobs.eager(strength))
        assert [result.counted[name] for name in ("switches", "merges", "loads")] == [1, 0, 0]
    # A quantised file was chosen to save VRAM, so it gets no second copy.
    assert bool(jobs.report["pristine_bytes"]) != isinstance(stored, str) and not turned_off()


@pytest.mark.parametrize("stored", [None, "scaled"])
def test_compiled_code_reads_the_switched_weights(jobs_of, turned_off, stored):
    counted = jobs_of(stored=stored).check(0.5, 1.0, 0.0, -0.7)
    assert not turned_off()
    assert [counted[name] for name in ("switches", "merges", "loads", "traces")] == [1, 0, 0, 0]
    assert (counted["fetches"] > 0) == bool(stored)  # the others come from the pristine copies


def test_switch_refills_pages_that_were_evicted_since_the_last_job(jobs, card):
    jobs.check(0.5, 1.0)
    card.evict()
    counted = jobs.check(-0.7)
    assert (counted["switches"], counted["loads"]) == (1, 0) and counted["filled"] > 0


def test_switch_without_room_for_pristine_copies_uploads_again(jobs, card):
    card.resize(5 * 2**30)
    counted = jobs.check(0.5, 1.0, -0.7)
    assert counted["switches"] == 1 and counted["fetches"] > 0 == jobs.report["pristine_bytes"]


def test_lora_of_a_stock_job_in_between_does_not_stay(jobs):
    jobs.check(0.5, 1.0)
    other = jobs.base.clone()
    layer = jobs.base.model.diffusion_model.txt_in  # no LoRA of the other jobs touches it
    other.add_patches({"diffusion_model.txt_in.weight": (torch.ones(layer.weight.shape),)})
    jobs.run(other)
    assert jobs.check(1.0)["loads"] == 1


def test_merge_with_other_arithmetic_is_left_to_comfyui(jobs, turned_off, monkeypatch):
    own = Merge.__call__
    monkeypatch.setattr(Merge, "__call__", lambda *args: own(*args) + 1e-8)
    assert jobs.check(0.5, 1.0, 0.2)["switches"] == 0
    assert turned_off() == {"SWITCHING"}


def test_slot_whose_merge_failed_is_not_taken_for_filled(jobs, turned_off, monkeypatch):
    def fail_once(*args):
        if failures:
            raise failures.pop()
        return own(*args)

    jobs.check(0.5)
    expected = jobs.eager(1.0)
    own, failures = Merge.__call__, [RuntimeError("CUDA error: invalid argument")]
    monkeypatch.setattr(Merge, "__call__", fail_once)
    jobs.require(jobs.run(jobs.model(1.0)), expected)
    assert not failures and turned_off() == {"SWITCHING"}


def test_graph_outlasts_a_switch_and_an_eviction(jobs, switch_then_evict):
    switched, evicted = switch_then_evict(jobs)
    assert jobs.report["replay"] == "on"
    for counted in (switched, evicted):
        assert [counted[name] for name in ("switches", "captures", "replays")] == [1, 0, STEPS]
    assert evicted["merges"] > 0
