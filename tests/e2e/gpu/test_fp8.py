import pytest
import torch

from support import card
from support.comfyui.workflows import COMPILE, error, lora, stock, switch, text_to_image
from support.seeded import models

pytestmark = pytest.mark.gpu
FP8 = (COMPILE[0], {"precision": "fp8"})
MODEL, LORA = "short_flux", "short_flux_lora"


@pytest.fixture(scope="module")
def sample(server, model_folder):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    models.write_at_once(model_folder, [MODEL, LORA])

    def run(*nodes, **settings):
        settings = {"width": 256, "height": 256, "steps": 6} | settings
        result = server.run(text_to_image(MODEL, nodes, **settings))
        if FP8 in nodes:
            assert not report(server)["uncompiled"], server.status()["messages"]
            assert result.counted["eager_calls"] == 0 < result.counted["compiled_calls"]
            assert report(server)["fp8_layers"] == 2 * 8 + 2 * 2
        return result

    return run


def report(server):
    return next(m for m in server.status()["models"] if m["file"].startswith(MODEL))


def test_picture_is_near_eagers_and_eagers_stays_as_it_was(sample):
    sample()  # a server's very first job has other bits than the rest, also without us
    before, ours, again, after = (sample(*nodes) for nodes in ([], [FP8], [FP8], []))
    assert 5e-3 < error(ours.latent, before.latent) < 0.1
    assert ours.latent.equal(again.latent) and again.counted["replays"] > 0
    assert error(after.latent, before.latent) < 1e-3


def test_loras_and_sizes_take_effect_and_compile_nothing(sample):
    plain = sample(FP8)
    for nodes in ([switch(LORA)], [switch(LORA, -1.0)], [lora(LORA, 0.8)]):
        ours, eager = sample(*nodes, FP8), sample(*stock(nodes))
        assert error(ours.latent, eager.latent) < min(0.1, error(plain.latent, eager.latent) / 2)
        assert ours.counted["traces"] == 0
    assert sample(FP8).latent.equal(plain.latent)
    assert sample(FP8, width=400, height=176, prompt="fox " * 9).counted["traces"] == 0


def test_copies_replace_the_weights_in_vram_and_go_when_unloaded(server, sample, dynamic):
    used = []
    for nodes in ([COMPILE], [FP8]):
        server.free()
        sample(*nodes)
        used.append(card.used_by(server))
    assert used[1] < used[0] - report(server)["copy_bytes"] / 4
    server.free()
    assert not any(model["copy_bytes"] for model in server.status()["models"])
