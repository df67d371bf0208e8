"""A model that computes in another type than it is stored in is held, as any other."""

import comfy.sample
import comfy.sd
import pytest
import torch

from plugin.nodes.attach.sampler import attach
from support.comfyui.jobs import status
from support.comfyui.workflows import error
from support.simulated import vram
from warmstart.base.options import Options


def sample(model):
    seeded = torch.Generator().manual_seed(0)
    prompt = [[torch.randn(1, 77, 768, generator=seeded), {}]]
    noise = torch.randn(1, 4, 8, 8, generator=seeded)
    return comfy.sample.sample(
        model, noise, 2, 5.0, "euler", "simple", prompt, prompt, noise * 0, disable_pbar=True
    )


@pytest.mark.parametrize(
    ("capacity", "disabled"),
    [(vram.ROOMY, ()), (vram.ROOMY, ("copies",)), (2**25, ())],
    ids=["copied", "cast in each call", "streamed"],
)
def test_blocks_fetch_no_weights(card, model_folder, turned_off, capacity, disabled):
    path = model_folder / "diffusion_models" / "small_sd15_other.safetensors"
    model = comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float16})
    model.set_model_compute_dtype(torch.float32)
    expected = sample(model)
    card.resize(capacity)
    ours = attach(model, Options(disabled=frozenset(disabled)), None)
    for _ in range(2):
        before = card.counted["block_fetches"]
        assert error(sample(ours), expected) < 1e-4
    report = status()["models"][-1]
    assert card.counted["block_fetches"] == before and not turned_off()
    assert report["compiled_blocks"] == report["blocks"] > 0
    assert (report["streamed_bytes"] > 0) == (capacity < vram.ROOMY)
    assert (report["copy_bytes"] > model.model_size()) == (capacity == vram.ROOMY and not disabled)
