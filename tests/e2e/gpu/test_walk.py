"""The long random walk: 1,000 jobs with ComfyUI's default flags, shared among several servers."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.comfyui import walk
from support.comfyui.server import Server

pytestmark = pytest.mark.gpu
JOBS, SERVERS = 1000, 8  # a job is bound by one core, not by the GPU


@pytest.fixture
def servers(tmp_path, model_folder):
    """With a store of their own, since kernels that are tuned on a shared card may differ."""
    env = {"WARMSTART_CACHE_DIR": tmp_path / "store", "OMP_NUM_THREADS": 1}
    with ExitStack() as stack:
        starting = []
        for number in range(SERVERS):
            starting.append(Server(tmp_path / str(number), model_folder, env=env, patience=180))
            stack.callback(starting[-1].stop)
        yield [stack.enter_context(server) for server in starting]


def test_1000_random_jobs_match_eager(servers):
    with ThreadPoolExecutor(SERVERS) as pool:
        compiles = map(walk.workflow, walk.jobs_that_compile(walk.ON_GPU))
        list(pool.map(Server.run, servers, compiles))
        walks = [
            pool.submit(walk.walk, server, seed, JOBS // SERVERS, walk.ON_GPU)
            for seed, server in enumerate(servers, 100)
        ]
    failures = [str(it.exception()) for it in walks if it.exception()]
    assert not failures, "\n\n".join(failures)
    counted = sum((it.result() for it in walks), Counter())
    print(counted)
    for path in ("replays", "block_replays", "switches", "callouts"):
        assert counted[path] > JOBS / 10, counted
    assert counted["full_loads"] < JOBS * 0.95, counted


def test_random_jobs_match_eager_without_dynamic_vram(server, mode):
    if mode == "default":
        pytest.skip("the long walk has dynamic VRAM")
    assert walk.walk(server, seed=2, length=30, scale=walk.ON_GPU)["replays"] > 0
