"""The memory readings that a browser on a CPU cannot reach."""

import random

import torch

from plugin.nodes.panel import vram
from plugin.nodes.panel.vram import Reading, split


def test_memory_is_split_by_owner():
    parts = split(Reading(total=100, free=30, own=50), weights=35, kept=5)
    assert parts == {"weights": 35, "warmstart": 5, "reserved": 10, "others": 20, "free": 30}


def test_what_is_not_known_is_not_guessed():
    parts = split(Reading(total=100, free=30, own=None), weights=35, kept=5)
    assert parts == {"weights": 35, "warmstart": 5, "unknown": 30, "free": 30}
    assert split(Reading(total=100, free=None, own=None), weights=35, kept=5) is None


def test_parts_add_up_even_if_the_counts_disagree():
    numbers = random.Random(0)
    for _ in range(1000):
        free, own, weights, kept = (numbers.randrange(130) for _ in range(4))
        parts = split(Reading(100, free, numbers.choice([own, None])), weights, kept)
        assert (sum(parts.values()), min(parts.values()) >= 0) == (100, True)


def test_without_nvml_torch_is_asked_only_between_jobs(monkeypatch, queue):
    asked = []
    monkeypatch.setattr(vram, "_nvml", lambda: None)
    monkeypatch.setattr(vram, "_cards", lambda: [vram.Card(torch.device("cuda:0"), "GPU", 100, "")])
    monkeypatch.setattr(vram.devices, "reserved_bytes", lambda _: asked.append("reserved") or 20)
    monkeypatch.setattr(vram.devices, "free_bytes", lambda _: asked.append("free") or 70)
    gauges = vram.Gauges()
    (idle,) = gauges.read({"cuda:0": 5}, [])
    assert idle["parts"] == {"weights": 0, "warmstart": 5, "reserved": 15, "others": 10, "free": 70}

    queue.currently_running[0] = "a job"
    (busy,) = gauges.read({"cuda:0": 5}, [])
    assert (busy["parts"], busy["history"], len(asked)) == (None, [30, None], 2)
    assert "not known while a job runs" in busy["note"]
