import pytest

from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, stock, text_to_image


@pytest.fixture(scope="session")
def cpu_server(tmp_path_factory, model_folder, store):
    base, env = tmp_path_factory.mktemp("server"), {"WARMSTART_CACHE_DIR": store}
    with Server(base, model_folder, "--cpu", env=env, folder_name="My Plugin-v1.0") as running:
        running.keep_compiler()
        yield running


@pytest.fixture(scope="session")
def compare(cpu_server):
    """Runs a workflow with and without Compile Model, and expects the same latent."""

    def run(model="small_sd15", before=(), after=(), uncompiled=False, tolerance=1e-4, **settings):
        ours = cpu_server.run(text_to_image(model, [*before, COMPILE, *after], **settings))
        plain = cpu_server.run(text_to_image(model, stock([*before, *after]), **settings))
        assert error(ours.latent, plain.latent) < tolerance
        assert plain.counted["compiled_calls"] == plain.counted["kernel_calls"] == 0
        if not uncompiled:
            assert ours.counted["eager_calls"] == 0 < ours.counted["compiled_calls"], (
                cpu_server.status()
            )
        return ours

    return run
