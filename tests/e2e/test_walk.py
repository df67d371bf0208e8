"""Short random walks. Each seed meets every event and every patch. The GPU has the long walk."""

import itertools
from dataclasses import replace

from support.comfyui import walk
from support.comfyui.server import on_simulated_gpu
from support.comfyui.workflows import error

JOBS = 18


def test_random_jobs_match_eager(cpu_server):
    assert walk.walk(cpu_server, 41, JOBS, walk.ON_CPU)["callouts"] > 0


def test_random_jobs_match_eager_with_dynamic_vram_and_graphs(tmp_path, model_folder, store):
    with on_simulated_gpu(tmp_path, model_folder, store) as server:
        counted = walk.walk(server, 87, JOBS, walk.ON_SIMULATED_GPU)
        server.run_node("RequireNoPins")
        assert server.status()["messages"] == []
    assert min(counted["replays"], counted["switches"]) > JOBS / 3, counted
    assert 0 < counted["full_loads"] < JOBS, counted


def test_each_lora_and_patch_of_the_walk_shows_through_a_gpus_rounding(cpu_server):
    plain = walk.Picture((64, 64), steps=1, tokens=77, cfg=1.0)  # CFG only makes them show more
    pictures = [replace(plain, loras=loras) for loras in walk.LORAS]
    pictures += [replace(plain, patch=name) for name in walk.ON_GPU.patches if name]
    latents = walk.eager_latents(cpu_server, pictures)
    for first, second in itertools.combinations(pictures, 2):
        assert error(latents[first], latents[second]) > 3 * walk.ON_GPU.tolerance, (first, second)
