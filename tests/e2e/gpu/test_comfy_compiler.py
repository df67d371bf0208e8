"""Inside comfy-aimdo's real recording of allocations, opened as later releases open it."""

import importlib.util
import itertools
import json
import os
import re

import pytest

from support import CHECKOUT
from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, lora, text_to_image
from support.seeded.popular import JOBS

pytestmark = pytest.mark.gpu
STEPS = 14  # enough for ranges of blocks to get CUDA graphs
_numbers = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_folder, store):
    if not importlib.util.find_spec("comfy_aimdo.malloc_graph"):
        pytest.skip("this comfy-aimdo records nothing")
    path = [str(CHECKOUT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"WARMSTART_CACHE_DIR": store, "PYTHONPATH": os.pathsep.join(path)}
    with Server(tmp_path_factory.mktemp("recorded"), model_folder, env=env) as running:
        counted_by_compiler(running)
        yield running


def counted_by_compiler(server):
    """Since the last call."""
    server.run_node("ComfyCompiler", on=True, number=next(_numbers))
    return json.loads(re.findall("The compiler counted (.*)", server.log())[-1])


@pytest.mark.parametrize("streamed", [False, True], ids=["resident", "streamed"])
@pytest.mark.parametrize("family", ["h3", "ltx23"], ids=["around_step", "around_blocks"])
def test_compiled_blocks_are_recorded_and_nothing_of_ours_is(
    server, model_folder, family, streamed
):
    job = JOBS[family]
    job.write(model_folder, job.tiny)
    after = [("KeepInVram", {"mib": 0})] * streamed
    replayed = 0
    for strength, size in ((1.0, 128), (0.5, 128), (0.5, 192)):
        settings = {"stored": job.stored, "width": size, "height": size, "frames": 17, "cfg": 1.0}
        before, settings = [lora(f"{job.tiny}_lora", strength)], settings | {"steps": STEPS}
        ours = server.run(text_to_image(job.tiny, [*before, COMPILE, *after], **settings))
        with_us = counted_by_compiler(server)
        plain = server.run(text_to_image(job.tiny, [*before, *after], **settings))
        without_us = counted_by_compiler(server)
        print(ours.counted, with_us, without_us, error(ours.latent, plain.latent))
        assert error(ours.latent, plain.latent) < 0.1
        assert ours.counted["eager_calls"] == 0 < ours.counted["compiled_calls"], server.status()
        # A first call's check and each capture end the recording of their step.
        assert without_us["steps"] == STEPS and with_us["steps"] >= STEPS - 3
        assert with_us["rogues"] <= without_us["rogues"]
        replayed += ours.counted["block_replays"]
    assert streamed or replayed
    assert not any("ComfyUI's own compiler" in it for it in server.status()["messages"])
