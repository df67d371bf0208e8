"""Families without graphs of whole steps have theirs by ranges of blocks."""

import pytest

from support.seeded import models

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["wan21", "z_image", "sd35_medium", "ltx2", "krea2", "flux2"])
def test_every_block_is_replayed(compare, server, model_folder, family):
    models.write(model_folder, name := f"tiny_{family}")
    prompts = {
        "prompt": "a red fox",
        "negative": "a bad photo",
        "steps": 13,
    }  # of one length, so in one batch
    for seed in (0, 1):
        counted = compare(name, tolerance=6e-2, width=64, height=64, seed=seed, **prompts).counted
    replayed = counted["replays"] + counted["block_replays"]
    assert replayed == counted["compiled_calls"], server.status()["models"][-1]["replay"]
