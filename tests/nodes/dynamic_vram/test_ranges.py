"""A family without graphs of whole steps, on ComfyUI's own loop and weights."""

from support.comfyui.jobs import STEPS
from warmstart.graphs import cache


def test_wans_range_survives_loras_and_an_eviction(jobs_of, switch_then_evict, monkeypatch):
    monkeypatch.setattr(cache, "_SHORT_RUN_BY_RANGES", 0)
    switched, evicted = switch_then_evict(jobs := jobs_of("tiny_wan21"))
    assert jobs.report["graphs"] == 1
    assert switched["block_replays"] == evicted["block_replays"] == 3 * STEPS
