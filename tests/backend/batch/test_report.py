from dataclasses import asdict
from pathlib import Path

from warmstart.base.status import ModelReport, Status
from warmstart.batch.client import Client, Result
from warmstart.batch.jobs import Job
from warmstart.batch.report import Report


def test_the_summary_says_what_ran_uncompiled_and_why(monkeypatch):
    status, vae, unet = Status(), ModelReport("VAE", "", "cpu"), ModelReport("UNet", "", "cpu")
    status.note_skipped(vae, "it is faster as it is")
    status.note_blocks(unet, [None], {})
    status.count({"compiled_calls": 4})
    answer = status.snapshot() | {"models": [asdict(unet), asdict(vae)]}
    monkeypatch.setattr(Client, "_json", lambda *_, **__: answer)
    client, report = Client("http://127.0.0.1"), Report()
    report.begin(Path("results.jsonl"), 1, 1)
    report.count(Job(1, 1, {}), Result(), "GPU")
    report.workers = [dict(name="GPU", counters=client.counters(), uncompiled=client.uncompiled())]
    assert report.summary().lines[:2] == [
        "GPU: 1 job, with code compiled earlier",
        "  VAE ran uncompiled: it is faster as it is.",
    ]
