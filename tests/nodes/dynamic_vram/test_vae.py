"""VAE Speedup leaves out ComfyUI's load while that would change nothing."""

import comfy.model_management as mm
import comfy.sd
import comfy.utils
import pytest
import torch

from plugin.nodes.comfyui.services import services
from support.comfyui.fast_vae import counters, fast, noise
from support.comfyui.workflows import error

LATENT = noise(1, 16, 1, 2, 2)


@pytest.fixture
def vaes(model_folder, card):
    """The second is a load of the same file that never meets us."""
    path = str(model_folder / "vae" / "small_wan_vae.safetensors")
    return [comfy.sd.VAE(comfy.utils.load_torch_file(path), dtype=torch.float32) for _ in range(2)]


@pytest.fixture
def loads_for(card, vaes):
    def decode(ours):
        expected = vaes[1].decode(LATENT)
        loads, calls = card.counted["loads"], counters(services.engine)["vae_calls"]
        assert error(ours.decode(LATENT), expected) < 1e-5
        assert counters(services.engine)["vae_calls"] == calls + 1
        return card.counted["loads"] - loads

    return decode


def test_repeated_job_is_not_loaded_or_described_again(vaes, loads_for, turned_off):
    ours = fast(vaes[0])
    assert [loads_for(ours) for _ in range(3)] == [1, 1, 0] and not turned_off()
    runner = ours.warmstart.speedup(ours.first_stage_model, True)
    before = runner._described
    assert loads_for(ours) == 0 and runner._described is before


def test_load_follows_whatever_else_has_touched_the_model(vaes, loads_for):
    ours = fast(vaes[0])
    for disturb in (lambda: None, lambda: vaes[0].decode(LATENT), mm.unload_all_models):
        disturb()
        assert [loads_for(ours) for _ in range(3)][::2] == [1, 0]


@pytest.mark.parametrize("key", ["conv2.bias", "decoder.middle.0.residual.2.weight"])
def test_patch_on_a_weight_counts_at_once(vaes, loads_for, key):
    ours, before = fast(vaes[0]), vaes[1].decode(LATENT)
    assert [loads_for(ours) for _ in range(3)][-1] == 0
    for vae in vaes:
        shape = vae.first_stage_model.get_parameter(key).shape
        vae.patcher.add_patches({key: (torch.full(shape, 0.3),)})
    loads_for(ours)
    assert error(vaes[1].decode(LATENT), before) > 1e-3
