"""Where a call of the model stands, as ComfyUI's own samplers show it."""

import comfy.sample
import comfy.sd
import pytest
import torch

from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host.jobs import ComfyJobs


@pytest.mark.parametrize(("sampler", "steps"), [("euler", [0, 1, 2]), ("dpm_2", [0, 0, 1, 1, 2])])
def test_position_has_the_step_its_sigma_and_both_branches(model_folder, sampler, steps):
    (file,) = model_folder.glob("*/small_sd15.safetensors")
    model = comfy.sd.load_checkpoint_guess_config(str(file), False, False)[0]
    jobs, positions = ComfyJobs(Progress(None)), []

    def forward(*args, **kwargs):
        positions.append(jobs.position((args, kwargs)))
        return torch.zeros_like(args[0])

    model.model.diffusion_model.forward = forward
    prompt, latent = [[torch.zeros(1, 77, 768), {}]], torch.zeros(1, 4, 8, 8)
    comfy.sample.sample(model, latent, 3, 7.0, sampler, "normal", prompt, prompt, latent)
    assert [position.step for position in positions] == steps
    assert all(sorted(position.branches) == [0, 1] for position in positions)
    sigmas = [position.sigma for position in positions]
    assert sigmas == sorted(set(sigmas), reverse=True) and sigmas[0] == pytest.approx(14.6, abs=0.1)
