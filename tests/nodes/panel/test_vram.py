"""Where NVML is absent, torch is asked, but never beside a job."""

from types import SimpleNamespace

import execution
import pytest
import torch
from server import PromptServer

from plugin.nodes.panel import vram


@pytest.fixture
def queue(monkeypatch):
    server = SimpleNamespace(prompt_queue=execution.PromptQueue(None))
    monkeypatch.setattr(PromptServer, "instance", server, raising=False)
    return server.prompt_queue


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
