"""Inside comfy-aimdo's real recording of allocations, opened as later releases open it."""

import importlib.util
import itertools
import json
import os
import re
from collections import Counter
from functools import partial

import pytest

from support import CHECKOUT
from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, lora, text_to_image, with_cached_prefix
from support.seeded.popular import JOBS

pytestmark = pytest.mark.gpu
STEPS = 14  # enough for ranges of blocks to get CUDA graphs
_numbers = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(tmp_path_factory, folder, store):
    if not importlib.util.find_spec("comfy_aimdo.malloc_graph"):
        pytest.skip("this comfy-aimdo records nothing")
    path = [str(CHECKOUT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"WARMSTART_CACHE_DIR": store, "PYTHONPATH": os.pathsep.join(path)}
    with Server(tmp_path_factory.mktemp("recorded"), folder, env=env) as running:
        running.keep_compiler()
        yield running


def counted_by_compiler(server, on=True):
    """Since the last call."""
    server.run_node("ComfyCompiler", on=on, number=next(_numbers))
    return Counter(json.loads(re.findall("The compiler counted (.*)", server.log())[-1]))


def compare(server, workflow, before=(), after=(), *, stock_is_recorded=True):
    """Returns our counters, and the compiler's with and without Compile Model."""
    counted_by_compiler(server)
    ours = server.run(workflow([*before, COMPILE, *after], steps=STEPS))
    with_us = counted_by_compiler(server, stock_is_recorded)
    plain = server.run(workflow([*before, *after], steps=STEPS))
    without_us, distance = counted_by_compiler(server), error(ours.latent, plain.latent)
    print(ours.counted, with_us, without_us, distance)
    assert distance < 3e-2
    assert ours.counted["eager_calls"] == 0 < ours.counted["compiled_calls"], server.status()
    assert not [it for it in server.status()["messages"] if "ComfyUI's own compiler" in it]
    return ours.counted, with_us, without_us


def assert_recorded(jobs, streamed):
    """A first call's check, a library's first workspace and a capture each cost one step."""
    for _, with_us, without_us in jobs:
        assert without_us["steps"] == STEPS and with_us["steps"] >= STEPS - 3
        assert with_us["rogues"] <= without_us["rogues"]
    assert streamed or any(counted["block_replays"] for counted, *_ in jobs)


def popular(folder, family, size=128):
    job = JOBS[family]
    job.write(folder, job.tiny)
    settings = {"stored": job.stored, "width": size, "height": size, "frames": 22, "cfg": 1.0}
    return partial(text_to_image, job.tiny, **settings)


@pytest.mark.parametrize("streamed", [False, True], ids=["resident", "streamed"])
@pytest.mark.parametrize("family", ["h3", "ltx23"], ids=["around_step", "around_blocks"])
def test_compiled_blocks_are_recorded_and_nothing_of_ours_is(server, folder, family, streamed):
    after, jobs = [("KeepInVram", {"mib": 0})] * streamed, []
    for strength, size in ((1.0, 128), (0.5, 128), (0.5, 192)):
        before = [lora(f"{JOBS[family].tiny}_lora", strength)]
        jobs.append(compare(server, popular(folder, family, size), before, after))
    assert_recorded(jobs, streamed)


def test_patch_that_keeps_a_tensor_around_step_ends_the_recording_and_not_the_job(server, folder):
    patch = [("KeepAcrossBlocks", {})]
    _, with_us, _ = compare(server, popular(folder, "h3"), patch, stock_is_recorded=False)
    assert "breaks" in with_us and not with_us["steps"]  # some began, and none came to its end


@pytest.mark.parametrize("streamed", [False, True], ids=["resident", "streamed"])
def test_cached_prefix_outlives_the_recordings_and_the_graphs(server, streamed):
    after, jobs = [("KeepInVram", {"mib": 0})] * streamed, []
    for prompt, size in (("a red fox", 128), ("a grey hen", 128), ("hen " * 9, 192)):
        workflow = partial(with_cached_prefix, prompt=prompt, width=size, height=size)
        jobs.append(compare(server, workflow, after=after))
    assert_recorded(jobs, streamed)
    assert [counted["callouts"] for counted, *_ in jobs] == [3] * 3  # they fill the cache
