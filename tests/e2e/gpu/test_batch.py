"""`warmstart run --ray` on a GPU. With only one, the two workers share it."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support.comfyui import batches
from support.comfyui.workflows import COMPILE, error, text_to_image
from support.seeded import models
from warmstart.store import prune
from warmstart.store.store import Store

pytestmark = pytest.mark.gpu


def test_two_workers_share_code_and_choices_and_give_the_same_bits(tmp_path):
    pytest.importorskip("ray")
    models.write(tmp_path / "models", "small_flux")
    # Large enough for attention to be measured. Each job samples without Compile Model too.
    graph = text_to_image("small_flux", [COMPILE], width=1024, height=1024, steps=4)
    sampler = graph[graph.find("KSampler")]["inputs"]
    sampler["latent_image"] = graph.add(
        "Hold", latent=sampler["latent_image"], folder=str(tmp_path), step="wait"
    )
    plain = graph.add("KSampler", **sampler | {"model": [graph.find("UNETLoader"), 0]})
    graph.add("SaveLatent", samples=plain, filename_prefix="plain")
    store, out = Store(tmp_path / "store"), tmp_path / "out"
    process = batches.command(
        *batches.files(tmp_path, graph, [{}] * 8), "--store", store.root, "--ray", "--workers", 2,
        *batches.to_start(tmp_path / "base", tmp_path / "models"),
    )  # fmt: skip
    for step, workers in (("wait1", 1), ("wait2", 2)):  # one goes first, and neither takes all
        batches.held_at(step, workers, tmp_path, process)
        (tmp_path / f"{step}.go").touch()
    summary = batches.summary(process)

    counters = [worker["counters"] for worker in summary["workers"]]
    keys = [entry.id.partition("-")[0] for entry in prune.entries(store)]
    assert len(counters) == 2 and all(c["eager_calls"] == 0 < c["compiled_calls"] for c in counters)
    assert sum(c["compiles"] for c in counters) == len(keys) == len(set(keys))
    assert all(c["compiles"] + c["cache_loads"] == len(keys) for c in counters)
    questions = [json.loads(path.read_bytes())["question"] for path in store.choices.iterdir()]
    assert any("attention" in question for question in questions)
    latents = [
        [load_file(out / file["name"])["latent_tensor"] for file in record["files"]]
        for record in batches.results(out)
    ]
    assert all(torch.equal(ours, latents[0][0]) for ours, _ in latents)
    assert error(*latents[0]) < 3e-2
