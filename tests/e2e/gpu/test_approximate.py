"""The steps that Approximate Model computes are replayed, from the graphs of the exact run."""

import pytest

from support.comfyui.workflows import COMPILE, approximate, error, text_to_image

pytestmark = pytest.mark.gpu


def test_every_level_replays_the_graph_of_the_exact_run(server):
    def run(*nodes):
        return server.run(text_to_image("small_flux", nodes, steps=24))

    for _ in range(2):
        run(COMPILE)
    for level, computed in ("light", 18), ("medium", 12), ("strong", 8):
        ours = run(COMPILE, approximate(level))
        counted = ours.counted
        assert (counted["replays"], counted["skipped_steps"]) == (computed, 24 - computed)
        assert counted["captures"] == counted["compiles"] == counted["eager_calls"] == 0
        assert error(ours.latent, run(approximate(level)).latent) < 6e-2
