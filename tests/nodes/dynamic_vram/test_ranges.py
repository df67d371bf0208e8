"""A family without graphs of whole steps, on ComfyUI's own loop and weights."""

from plugin.nodes.comfyui.services import services
from support.comfyui.jobs import STEPS
from support.simulated.graphs import simulated_graphs
from warmstart.graphs import cache
from warmstart.runtime.engine import Engine


def test_wans_range_survives_loras_and_an_eviction(jobs_of, card, store, monkeypatch):
    jobs = jobs_of("tiny_wan21")

    monkeypatch.setattr(cache, "_SHORT_RUN_BY_RANGES", 0)

    def evict(step):
        card.evict()
        jobs.weight_range.prioritize()

    with simulated_graphs():
        monkeypatch.setattr(services, "_engine", Engine(store))  # its code must load in here
        switched = jobs.check(0.5, 1.0, -0.7)
        evicted = jobs.run(jobs.model(0.5), evict)
    jobs.require(evicted, jobs.eager(0.5))
    assert jobs.report["graphs"] == 1
    assert switched["block_replays"] == evicted.counted["block_replays"] == 3 * STEPS
