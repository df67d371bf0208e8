"""The models that most people run, as their templates ship them, with no room for any weight."""

import re

import pytest
from safetensors.torch import load_file

from plugin.nodes.comfyui.compat import Capability
from support.comfyui.server import Server, on_simulated_gpu
from support.comfyui.workflows import COMPILE, error, lora, text_to_image
from support.marks import on_request
from support.seeded.popular import JOBS, UNSTABLE_IN_FP8

PLACES = [pytest.param("cpu", marks=on_request), pytest.param("gpu", marks=pytest.mark.gpu)]
NO_ROOM = ("KeepInVram", {"mib": 0})
LEAST_SLOT = 2**14  # bytes; ComfyUI keeps smaller layers in VRAM
#: H3 and LTX run their blocks for the prompt only once, before the first step.
IN_A_STEP = r"(?!token_refiner|\w+_connector).*(blocks|layers)\.\d"


@pytest.fixture(scope="module", params=PLACES)
def server(request, tmp_path_factory, model_folder, store):
    base, on_gpu = tmp_path_factory.mktemp("streamed"), request.param == "gpu"
    with (
        Server(base, model_folder, env={"WARMSTART_CACHE_DIR": store})
        if on_gpu
        else on_simulated_gpu(base, model_folder, store)
    ) as running:
        running.keep_compiler()
        running.on_gpu = on_gpu
        yield running


def bytes_of_blocks(folder, job):
    name = job.tiny + f"_{job.stored}" * bool(job.stored)
    tensors = load_file(folder / "diffusion_models" / f"{name}.safetensors")
    sizes = (t.nbytes for key, t in tensors.items() if re.match(IN_A_STEP, key))
    return sum(size for size in sizes if size > LEAST_SLOT)


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_every_block_streams_compiled_also_with_a_lora(server, model_folder, job):
    def sample(*nodes):
        # LTX keeps its first latent frame as it is, so it needs more than one.
        settings = {"stored": job.stored, "steps": 3, "prompt": "a red fox", "frames": 17}
        return server.run(text_to_image(job.tiny, nodes, **settings))

    job.write(model_folder, job.tiny)
    # A last bit can flip the rounding of an input to 8 bits.
    tolerance = 6e-2 if server.on_gpu else 2e-2 if job.stored == "convrot" else 1e-4
    results = []
    for loras in ([], [lora(f"{job.tiny}_lora")]):
        results.append(ours := sample(*loras, COMPILE, NO_ROOM))
        status = server.status()
        assert ours.counted["eager_calls"] == 0 < ours.counted["compiled_calls"], status
        assert status["models"][-1]["streamed_bytes"] >= bytes_of_blocks(model_folder, job), status
        # An unstable one is held to the compiled model that fits.
        reference = COMPILE if server.on_gpu and job.family in UNSTABLE_IN_FP8 else NO_ROOM
        assert error(ours.latent, sample(*loras, reference).latent) < tolerance
    base, patched = results
    assert patched.counted["traces"] == 0 and error(patched.latent, base.latent) > tolerance
    assert not [it for it in status["messages"] if it.startswith(Capability.STREAMING.value)]
