"""Puts any denoiser in a MODEL, so that ComfyUI's own samplers and nodes run it in this process."""

import comfy.latent_formats
import comfy.model_base
import comfy.model_patcher
import comfy.sample
import comfy.samplers
import comfy.supported_models_base
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from torch import nn


class _Wrappable(nn.Module):
    """As ComfyUI's models are, for EasyCache."""

    dtype = torch.float32

    def __init__(self, denoiser):
        super().__init__()
        self.denoiser = denoiser

    def forward(self, x, timestep, context, transformer_options, **_):
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
        # EasyCache writes to its input, which only a 16-bit model's cast makes a copy.
        return executor.execute(x.clone(), timestep, context, transformer_options)

    def _forward(self, x, timestep, context, transformer_options):
        return self.denoiser(x, timestep, context)


def as_model(denoiser, channels, *, flow, **sampling_settings):
    """`denoiser(x, timestep, prompt)` predicts the noise, or with `flow` the velocity."""
    config = comfy.supported_models_base.BASE({"disable_unet_model_creation": True})
    config.latent_format = comfy.latent_formats.LatentFormat()
    config.latent_format.latent_channels = channels
    config.sampling_settings = sampling_settings | ({"multiplier": 1.0} if flow else {})
    kinds = comfy.model_base.ModelType
    model = comfy.model_base.BaseModel(config, kinds.FLOW if flow else kinds.EPS)
    model.memory_usage_factor = 0  # so that the CFG branches always share a batch
    model.diffusion_model, cpu = _Wrappable(denoiser), torch.device("cpu")
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu)


def sample(model, latent, positive, negative=None, *, steps, seed=0, cfg=1.0, **settings):
    """A prompt is a tensor, or a CONDITIONING."""
    prompts = [
        [[it, {}]] if isinstance(it, torch.Tensor) else it
        for it in (positive, positive if negative is None else negative)
    ]
    sampler, scheduler = settings.pop("sampler", "euler"), settings.pop("scheduler", "simple")
    noise = comfy.sample.prepare_noise(latent, seed)
    if settings.get("disable_noise"):
        noise = torch.zeros_like(noise)
    torch.manual_seed(seed)
    with torch.no_grad():
        return comfy.sample.sample(
            model, noise, steps, cfg, sampler, scheduler, *prompts, latent, seed=seed,
            disable_pbar=True, **settings,
        )  # fmt: skip
