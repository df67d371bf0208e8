import pytest
import torch

from support import card
from support.comfyui.workflows import COMPILE, error, lora, stock, switch, text_to_image
from support.seeded import models
from warmstart.weights import narrowing

pytestmark = pytest.mark.gpu
MODEL, LORA = "short_flux", "short_flux_lora"


@pytest.fixture(scope="module", params=["fp8", "int8"])
def narrow(request):
    if lack := narrowing.missing(torch.device("cuda", 0), request.param):
        pytest.skip(lack)
    return COMPILE[0], {"precision": request.param}


@pytest.fixture(scope="module")
def sample(server, model_folder, narrow):
    models.write_at_once(model_folder, [MODEL, LORA])

    def run(*nodes, **settings):
        settings = {"width": 256, "height": 256, "steps": 6} | settings
        result = server.run(text_to_image(MODEL, nodes, **settings))
        if narrow in nodes:
            assert not report(server)["uncompiled"], server.status()["messages"]
            assert result.counted["eager_calls"] == 0 < result.counted["compiled_calls"]
            assert report(server)[f"{narrow[1]['precision']}_layers"] == 2 * 8 + 2 * 2
        return result

    return run


def report(server):
    return next(m for m in server.status()["models"] if m["file"].startswith(MODEL))


def test_picture_is_near_eagers_and_eagers_stays_as_it_was(sample, narrow):
    sample()  # a server's very first job has other bits than the rest, also without us
    before, ours, again, after = (sample(*nodes) for nodes in ([], [narrow], [narrow], []))
    assert 1e-3 < error(ours.latent, before.latent) < 0.1
    assert ours.latent.equal(again.latent) and again.counted["replays"] > 0
    assert error(after.latent, before.latent) < 1e-3


def test_loras_and_sizes_take_effect_and_compile_nothing(sample, narrow):
    plain = sample(narrow)
    for nodes in ([switch(LORA)], [switch(LORA, -1.0)], [lora(LORA, 0.8)]):
        ours, eager = sample(*nodes, narrow), sample(*stock(nodes))
        assert error(ours.latent, eager.latent) < min(0.1, error(plain.latent, eager.latent) / 2)
        assert ours.counted["traces"] == 0
    assert sample(narrow).latent.equal(plain.latent)
    assert sample(narrow, width=400, height=176, prompt="fox " * 9).counted["traces"] == 0


def test_copies_replace_the_weights_in_vram_and_go_when_unloaded(server, sample, narrow, dynamic):
    used = []
    for nodes in ([COMPILE], [narrow]):
        server.free()
        sample(*nodes)
        used.append(card.used_by(server))
    assert used[1] < used[0] - report(server)["copy_bytes"] / 4
    server.free()
    assert not any(model["copy_bytes"] for model in server.status()["models"])
