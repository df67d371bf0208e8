"""Sequences that are long enough for sparse attention, in too few steps for any to be forecast."""

import pytest

from support.comfyui.workflows import COMPILE, error, text_to_image
from support.seeded import models

pytestmark = pytest.mark.gpu
SIZES = {"tiny_wan22": (640, 640, 41), "tiny_h3": (1344, 768, 56), "tiny_kontext": (2176, 2176, 1)}


@pytest.mark.parametrize("model", SIZES)
def test_levels_keep_graphs_and_one_picture_and_compile_nothing(server, model_folder, model):
    models.write(model_folder, model)
    size = dict(zip(("width", "height", "frames"), SIZES[model], strict=True))

    def sample(level=None, *nodes):
        chosen = [("WarmstartApproximateModel", {"level": level})] if level else []
        return server.run(text_to_image(model, [*chosen, *nodes], steps=8, cfg=1.0, **size))

    sample()  # a process's first attention takes another kernel, also in stock
    exact, alone = sample(None, COMPILE), sample("strong")
    first, again, light = (sample(level, COMPILE) for level in ("strong", "strong", "light"))
    assert 0 < error(light.latent, exact.latent) < error(first.latent, exact.latent) < 0.1
    assert first.latent.equal(again.latent) and alone.latent.equal(sample("strong").latent)
    assert error(alone.latent, first.latent) < 3e-2
    for run in (first, light):
        assert run.counted["traces"] == run.counted["callouts"] == run.counted["eager_calls"] == 0
    assert again.counted["replays"] + again.counted["block_replays"] > 0, server.status()["models"]
    assert sample(None, COMPILE).latent.equal(exact.latent)
    assert not [it for it in server.status()["messages"] if "attention" in it]
