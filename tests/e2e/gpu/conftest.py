"""Servers on a GPU: with ComfyUI's default flags, and with its newer memory features off."""

import pytest

from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, stock, text_to_image

FLAGS = {"default": (), "legacy": ("--disable-dynamic-vram", "--disable-cuda-malloc")}


@pytest.fixture(scope="session", params=FLAGS)
def mode(request):
    return request.param


@pytest.fixture(scope="session")
def flags(mode):
    return FLAGS[mode]


@pytest.fixture
def dynamic(mode):
    if mode != "default":
        pytest.skip("it is about dynamic VRAM")


@pytest.fixture(scope="session")
def server(tmp_path_factory, model_folder, mode, flags, store):
    base = tmp_path_factory.mktemp(mode)
    with Server(base, model_folder, *flags, env={"WARMSTART_CACHE_DIR": store}) as running:
        yield running


@pytest.fixture(scope="session")
def compare(server):
    """Runs a workflow with and without our nodes, and expects the same latent."""

    def run(
        model="small_sd15", before=(), after=(), uncompiled=False, tolerance=None, on=server,
        settled=False, **settings,
    ):  # fmt: skip
        settings = {"width": 256, "height": 256, "steps": 5, **settings}
        # Ours goes first, so that it is the one to load and patch the weights.
        ours = on.run(text_to_image(model, [*before, COMPILE, *after], **settings))
        # With fp8, eager's first step after a change of LoRA has weights that are not rounded yet.
        for _ in range(1 + settled):
            plain = on.run(text_to_image(model, stock([*before, *after]), **settings))
        # Of a latent after a few steps in fp16 or bf16.
        usual = 3e-2 if "flux" in model or "wan" in model else 1e-2
        assert error(ours.latent, plain.latent) < (tolerance or usual)
        if not uncompiled:
            assert ours.counted["eager_calls"] == 0 < ours.counted["compiled_calls"], on.status()
        return ours

    return run
