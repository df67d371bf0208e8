"""Whether weights stay in VRAM, stream or are evicted, compiled code gives eager's picture."""

import time

import comfy.model_management as mm
import comfy.model_prefetch
import pytest

from support.comfyui.jobs import STEPS
from support.simulated import vram

GIB = 2**30


def kept(jobs):
    return {name for name in ("copy_bytes", "pristine_bytes") if jobs.report[name]}


@pytest.fixture(autouse=True)
def no_page_stays_pinned(card):
    yield
    assert card.pinned_pages == 0


def test_blocks_of_a_model_that_fits_fetch_no_weights(jobs_of, turned_off, each_file):
    name, stored = each_file
    jobs = jobs_of(name, stored)
    expected, model = jobs.eager(0.7), jobs.model(0.7)
    first, second = jobs.run(model), jobs.run(model)
    for result in (first, second):
        jobs.require(result, expected)
    assert first.counted["filled"] > 0 == second.counted["filled"] and not turned_off()
    # Wan's lone layers between its blocks are left to ComfyUI.
    assert second.counted["block_fetches" if name == "tiny_wan21" else "fetches"] == 0


def test_part_that_stays_in_vram_follows_a_change_of_lora(jobs, card):
    card.resize(jobs.base.model_size())  # half of it, since its file has 16 bits
    counted = jobs.check(0.7, 0.5, 0.0)
    assert counted["filled"] * vram.PAGE < card.used and counted["refused"] > 0


@pytest.mark.parametrize("may_return", [True, False])
def test_eviction_between_two_steps_loses_no_lora(jobs, card, may_return):
    def evict(step):
        if step == 0:
            card.evict()
            if may_return:
                jobs.weight_range.prioritize()

    jobs.check(0.3, 0.5)
    expected, pages = jobs.eager(0.7), jobs.weight_range.loaded_size() // vram.PAGE
    result = jobs.run(jobs.model(0.7), evict)
    jobs.require(result, expected)
    assert result.counted["evicted"] >= pages and result.counted["merges"] > 0
    assert result.counted["filled"] == pages * may_return
    assert (result.counted["refused"] == 0) == may_return


def test_eviction_inside_a_step_takes_none_of_its_pages(jobs, card):
    expected, pinned = jobs.eager(0.7), []

    def evict(*_):
        pinned.append(card.pinned_pages * vram.PAGE)
        card.evict()

    jobs.base.model.diffusion_model.single_blocks[0].register_forward_pre_hook(evict)
    result = jobs.run(jobs.model(0.7))
    jobs.require(result, expected)
    assert pinned == [jobs.weight_range.loaded_size()] * STEPS and result.counted["refused"] == 0


def test_refused_pages_are_asked_for_again_after_a_while(jobs, card, monkeypatch):
    clock, resident = time.monotonic, []

    def refuse_then_wait(step):
        resident.append(jobs.weight_range.loaded_size() > 0)
        if step == 0:
            card.evict()
        else:
            monkeypatch.setattr(time, "monotonic", lambda: clock() + 60)

    expected = jobs.eager(0.7)
    jobs.require(jobs.run(jobs.model(0.7), refuse_then_wait), expected)
    assert resident == [True, False, True]


def test_copies_give_way_when_the_card_fills_up_in_the_middle_of_a_run(jobs, card):
    jobs.check(0.3, 0.5)
    expected, seen = jobs.eager(0.5), []

    def fill_card(step):
        seen.append(kept(jobs))
        card.resize(GIB // 2)

    jobs.require(jobs.run(jobs.model(0.5), fill_card), expected)
    assert seen == [{"copy_bytes", "pristine_bytes"}, set(), set()]


def test_idle_model_makes_way_for_copies(jobs_of, card):
    idle, jobs = jobs_of(), jobs_of()
    idle.run(idle.base)
    expected = jobs.eager()
    jobs.run(jobs.base)
    mm.free_memory(0, vram.CARD)  # as each load on a card does, it marks them as idle
    # It falls short of the engine's reserve by less than the idle models hold.
    needed = jobs.base.model.memory_required((1, 16, 8, 8)) + GIB + GIB // 8
    card.resize(card.used + needed - idle.weight_range.loaded_size() // 2)
    copies = []
    result = jobs.run(jobs.model(), lambda _: copies.append(jobs.report["copy_bytes"]))
    jobs.require(result, expected)
    assert all(copies) and result.counted["evicted"] > 0 == result.counted["refused"]


def test_our_memory_goes_before_any_weight_does(jobs, card):
    jobs.check(0.3, 0.5)
    assert kept(jobs) == {"copy_bytes", "pristine_bytes"}
    mm.free_memory(card.free + 1, vram.CARD)
    assert not kept(jobs)
    jobs.check(0.7)


def test_unloading_frees_everything_and_the_next_job_loads_in_full(jobs, card):
    jobs.check(0.3, 0.5, 0.5)
    assert kept(jobs) and card.used
    mm.unload_all_models()
    assert not kept(jobs) and card.used == 0
    counted = jobs.check(0.5)
    assert counted["loads"] == 1 and counted["filled"] > 0


@pytest.mark.parametrize("capacity", [vram.ROOMY, 2**22], ids=["resident", "streaming"])
def test_job_after_a_cancelled_switch_has_its_own_lora(jobs, card, capacity):
    card.resize(capacity)
    jobs.check(0.3, 0.5)
    with pytest.raises(mm.InterruptProcessingException):
        jobs.run(jobs.model(-1.0), lambda _: mm.interrupt_current_processing())
    assert card.pinned_pages == 0
    jobs.check(0.5)


@pytest.mark.parametrize("change", [lambda *_: None, lambda: None], ids=["silent", "arguments"])
@pytest.mark.parametrize("capacity", [vram.ROOMY, 0], ids=["resident", "streaming"])
def test_without_block_uploads_layers_arrive_one_by_one(
    jobs, card, turned_off, monkeypatch, capacity, change
):
    monkeypatch.setattr(comfy.model_prefetch, "cleanup_prefetched_modules", change)
    card.resize(capacity)
    assert jobs.check(0.5, 1.0)["block_fetches"] == 0
    assert turned_off() == {"BLOCK_UPLOADS"}
