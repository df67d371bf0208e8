"""A model that does not fit gives the picture of one that does, and each LoRA is merged once."""

import uuid
from collections import Counter

import comfy.model_management as mm
import comfy.model_prefetch
import pytest
import torch
from comfy.model_patcher import LowVramPatch

from support.comfyui.jobs import STEPS
from support.comfyui.workflows import error
from support.simulated import vram
from warmstart.weights.ring import Ring


@pytest.fixture(autouse=True)
def nothing_stays_pinned_or_goes_off(card, turned_off):
    yield
    assert card.pinned_pages == 0 and not turned_off()


def halve(card, jobs):
    card.resize(jobs.base.model_size())  # its file has 16 bits, and a CPU computes in 32


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, "scaled"], ids=str)  # a CPU unpacks these
def test_lora_that_comfyui_streams_unrounded_gives_its_picture_without_its_merges(
    jobs_of, card, stored
):
    jobs = jobs_of("small_flux", stored)
    card.resize(0)
    counted = jobs.check(0.0, 0.7)
    assert counted["merges"] == counted["traces"] == counted["block_fetches"] == 0


def test_streamed_patches_are_read_once_and_follow_a_change(jobs_of, card, monkeypatch):
    def prepare(function, place, stream, copy=True, commit=True):
        card.counted["reads"] += copy
        return own(function, place, stream, copy, commit)

    jobs, own = jobs_of("small_flux", torch.float8_e4m3fn), LowVramPatch.prepare
    card.resize(0)
    expected, model = jobs.eager(0.7), jobs.model(0.7)
    monkeypatch.setattr(LowVramPatch, "prepare", prepare)
    first, second = jobs.run(model), jobs.run(model)
    jobs.require(second, expected)
    assert first.counted["reads"] > 0 == second.counted["reads"]

    ram = jobs.base.model.dynamic_pins[jobs.base.load_device]["weights"][0]
    pinned = ram.size
    for factor, copies in ((-2, 1), (3, 2)):  # other bytes, and then more of them
        changed = model.clone()
        changed.patches_uuid = uuid.uuid4()
        for key, ((strength, lora, *rest),) in model.patches.items():
            up, *others = lora.weights
            scaled = type(lora)(lora.loaded_keys, (up * factor / copies, *others))
            changed.patches[key] = [(strength, scaled, *rest)] * copies
        result = jobs.run(changed)
        assert ram.size == pinned
        assert error(result.latent, jobs.eager(0.7 * factor)) < 1e-2


@pytest.mark.parametrize("file", [("small_flux", None), ("tiny_wan21", "convrot")])
def test_lora_on_streamed_layers_is_merged_once_for_all_steps_and_jobs(jobs_of, card, file):
    jobs = jobs_of(*file)
    expected = {strength: jobs.eager(strength) for strength in (0.0, 0.7)}
    card.resize(0)
    for strength in (0.0, 0.7, 0.0):
        model, merges = jobs.model(strength), []
        for _ in range(1 + bool(strength)):
            result = jobs.run(model, lambda _, seen=merges: seen.append(card.counted["merges"]))
            jobs.require(result, expected[strength])
        assert len(set(merges)) == 1 and result.counted["block_fetches"] == 0
    assert merges[0] > 0 == result.counted["switches"]


def test_layer_that_gets_room_again_is_not_merged_again(jobs, card):
    expected, model = jobs.eager(0.7), jobs.model(0.7)
    card.resize(0)
    jobs.run(model)
    halve(card, jobs)
    result = jobs.run(model)
    jobs.require(result, expected)
    assert result.counted["filled"] > 0 == result.counted["merges"]
    absent = jobs.weight_range.offset - jobs.weight_range.loaded_size()
    assert absent <= jobs.report["streamed_bytes"] < absent + 2 * vram.PAGE


def test_merged_weights_take_no_more_ram_than_stock_and_leave_it_its_own(jobs_of, card):
    jobs = jobs_of("tiny_wan21", "convrot")
    expected, plain = jobs.eager(0.7), jobs.eager()
    card.resize(0)
    jobs.base.set_in_use_by_current_prompt(True)
    jobs.run(jobs.base)
    card.pinnable = before = card.pinned_bytes
    jobs.require(jobs.run(model := jobs.model(0.7)), expected)
    assert jobs.run(model).counted["merges"] == 0 and card.pinned_bytes <= before
    assert error(jobs.run(jobs.base).latent, plain) < jobs.tolerance


@pytest.mark.parametrize("pinnable", [0, 2**20])
def test_without_ram_for_it_a_lora_is_merged_in_every_step(jobs_of, card, pinnable):
    jobs = jobs_of("tiny_wan21", "convrot")
    expected = jobs.eager(0.7), jobs.eager()
    mm.unload_all_models()
    card.resize(0)
    card.pinnable, merges = pinnable, []
    result = jobs.run(jobs.model(0.7), lambda _: merges.append(card.counted["merges"]))
    jobs.require(result, expected[0])
    jobs.require(jobs.run(jobs.model()), expected[1])
    assert len(set(merges)) == STEPS and card.pinned_bytes <= pinnable


def test_comfyui_takes_its_ram_back_in_the_middle_of_a_run(jobs, card):
    def take_back(_):
        jobs.base.partially_unload_ram(2**40)

    expected = jobs.eager(0.7)
    halve(card, jobs)
    jobs.require(jobs.run(jobs.model(0.7), take_back), expected)


def test_activations_can_evict_what_stayed_between_any_two_blocks(jobs, card):
    def evict(*_):
        sizes.append(jobs.weight_range.loaded_size())
        card.resize(max(card.capacity - 2 * vram.PAGE, 0))

    expected, sizes = jobs.eager(0.7), []
    halve(card, jobs)
    for block in jobs.base.model.diffusion_model.single_blocks:
        block.register_forward_pre_hook(evict)
    jobs.require(jobs.run(jobs.model(0.7)), expected)
    assert len(set(sizes)) == len(sizes) == 2 * STEPS


def test_model_that_prefetches_does_not_move_its_blocks_twice(jobs, card, monkeypatch):
    def as_minimax_does(block, *_):
        options = {"prefetch_dynamic_vbars": True}
        queue = comfy.model_prefetch.make_prefetch_queue([block], vram.CARD, options)
        queues.update([queue is not None])

    expected, queues = jobs.eager(), Counter()
    halve(card, jobs)
    monkeypatch.setattr(mm, "device_supports_non_blocking", lambda _: True)
    monkeypatch.setattr(comfy.model_prefetch, "PREFETCH_QUEUES", [])
    jobs.base.model.diffusion_model.single_blocks[0].register_forward_pre_hook(as_minimax_does)
    jobs.require(jobs.run(jobs.model()), expected)
    jobs.run(jobs.base)
    assert queues == {False: STEPS, True: STEPS}


def test_prefetch_is_off_from_the_first_step_in_which_a_model_no_longer_fits(jobs, card):
    def note(*_):
        is_off.append(comfy.model_prefetch.make_prefetch_queue is not own)

    expected, own, is_off = jobs.eager(), comfy.model_prefetch.make_prefetch_queue, []
    jobs.base.model.diffusion_model.single_blocks[0].register_forward_pre_hook(note)
    jobs.require(jobs.run(jobs.model(), lambda _: card.resize(0)), expected)
    assert is_off == [False] + [True] * (STEPS - 1)


def test_job_finishes_if_there_is_no_room_for_a_whole_block(jobs, card, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    def one_layer_only(buffer, size, offset=0):
        if offset:
            raise RuntimeError(f"VRAM grow failed: {offset + size} bytes")
        return own(buffer, size)

    expected, own = jobs.eager(), vram.UploadBuffer.get
    card.resize(0)
    monkeypatch.setattr(Ring, "grow", refuse)
    monkeypatch.setattr(vram.UploadBuffer, "get", one_layer_only)
    assert error(jobs.run(jobs.model()).latent, expected) < jobs.tolerance
