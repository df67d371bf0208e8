"""Packs that skip steps or blocks, as they are. COMFYUI_PACKS names a folder with their checkouts.

Each decides in Python what to skip, and most replace a part of the model's forward to do it.
"""

from typing import NamedTuple

import pytest

from support import PACK_FOLDER
from support.comfyui.server import Server, on_simulated_gpu
from support.comfyui.workflows import COMPILE, approximate, error, text_to_image


class Cache(NamedTuple):
    pack: str
    model: str
    method: str  # as our message spells it
    node: str
    inputs: dict


CACHES = {
    "WaveSpeed": Cache(
        "Comfy-WaveSpeed", "small_sd15", "fbcache", "ApplyFBCacheOnModel",
        dict(
            object_to_patch="diffusion_model", residual_diff_threshold=1.0, start=0.0, end=1.0,
            max_consecutive_cache_hits=1,
        ),
    ),
    "Spectrum": Cache(
        "ComfyUI-Spectrum-Proper", "small_flux", "spectrum", "SpectrumApplyFlux",
        dict(
            enabled=True, blend_weight=0.5, degree=2, ridge_lambda=0.1, window_size=2.0,
            flex_window=0.75, warmup_steps=4, tail_actual_steps=1, max_history=128, debug=False,
        ),
    ),
    "CacheDiT": Cache(
        "ComfyUI-CacheDiT", "small_wan", "cachedit", "WanCacheOptimizer",
        dict(enable=True, warmup_steps=2, skip_interval=2, print_summary=False),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize("card", ["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_cache_keeps_its_effect_and_is_not_stacked_on(name, card, tmp_path, model_folder, store):
    cache, tolerance = CACHES[name], 1e-4 if card == "simulated" else 3e-2
    if not (pack := PACK_FOLDER / cache.pack).is_dir():
        pytest.skip(f"COMFYUI_PACKS has no {cache.pack}")
    if card == "simulated":
        started = on_simulated_gpu(tmp_path, model_folder, store, packs=[pack])
    else:
        started = Server(tmp_path, model_folder, env={"WARMSTART_CACHE_DIR": store}, packs=[pack])

    def run(*nodes):
        """On a model that is loaded anew, since some packs change it for good, and has graphs."""
        server.request("/free", {"free_memory": True})
        server.free()
        counted = server.run(text_to_image(cache.model, [COMPILE], steps=20)).counted
        assert counted["replays"] or counted["block_replays"], server.status()["models"]
        return server.run(text_to_image(cache.model, nodes, steps=20))

    with started as server:
        theirs = cache.node, cache.inputs
        exact, cached = run().latent, run(theirs).latent
        assert error(cached, exact) > 1e-3
        for nodes in (theirs, COMPILE), (COMPILE, theirs):
            ours = run(*nodes)
            assert error(ours.latent, cached) < min(tolerance, error(ours.latent, exact))
            assert ours.counted["eager_calls"] == 0 < ours.counted["compiled_calls"]
        for nodes in (theirs, approximate()), (approximate(), theirs):
            both = run(*nodes)
            assert both.counted["skipped_steps"] == 0 and error(both.latent, cached) < tolerance
        said = [it for it in server.status()["messages"] if "Approximate Model is off" in it]
        assert said and all(cache.method in it.lower() for it in said)
