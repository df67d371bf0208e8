"""Short random walks. The GPU tests have the long one."""

import itertools
from dataclasses import replace

from support import walk
from support.server import on_simulated_gpu
from support.workflows import error


def test_random_changes_always_match_eager(cpu_server):
    walk.walk(cpu_server, seed=0, length=18, scale=walk.ON_CPU)


def test_random_changes_under_dynamic_vram_always_match_eager(tmp_path, model_folder, store):
    with on_simulated_gpu(tmp_path, model_folder, store, graphs=True) as server:
        counted = walk.walk(server, seed=1, length=20, scale=walk.ON_SIMULATED_GPU)
        server.run_node("RequireNoPins")
        print(counted, server.status()["messages"])
        assert counted["switches"] > 0


def test_each_lora_and_patch_of_the_walk_shows_through_a_gpus_rounding(cpu_server):
    plain = walk.Picture((64, 64), steps=1, tokens=77, cfg=1.0)  # where they show least
    pictures = [replace(plain, loras=loras) for loras in walk.LORAS]
    pictures += [replace(plain, patch=name) for name in walk.ON_GPU.patches if name]
    latents = walk.eager_latents(cpu_server, pictures)
    for first, second in itertools.combinations(pictures, 2):
        assert error(latents[first], latents[second]) > 3 * walk.ON_GPU.tolerance, (first, second)
