"""Diffusers' pipelines for Flux, Qwen-Image, Wan and Z-Image, seeded and without text encoders.

A `short` one has its real widths but few blocks, so it compiles the same code in little memory.
"""

from typing import NamedTuple

import diffusers
import torch
from accelerate import init_empty_weights

from support.seeded.pipelines import seeded

_KL = dict(
    block_out_channels=(128, 256, 512, 512), layers_per_block=2, latent_channels=16,
    down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
    use_quant_conv=False, use_post_quant_conv=False, shift_factor=0.1,
)  # fmt: skip
_VAES = {  # as they are, and tiny
    "AutoencoderKL": (_KL, dict(block_out_channels=(32,) * 4, layers_per_block=1)),
    "AutoencoderKLQwenImage": ({}, dict(base_dim=4, num_res_blocks=1)),
    "AutoencoderKLWan": ({}, dict(base_dim=4, num_res_blocks=1)),
}
_HEADS = dict(num_attention_heads=2, attention_head_dim=16)


class Model(NamedTuple):
    classes: tuple[str, str, str]  # the pipeline, the transformer and the VAE
    full: dict
    short: dict
    tiny: dict
    prompt: tuple[int, int]
    call: dict


MODELS = {
    "flux_dev": Model(
        ("FluxPipeline", "FluxTransformer2DModel", "AutoencoderKL"), dict(guidance_embeds=True),
        dict(num_layers=2, num_single_layers=2), _HEADS | dict(axes_dims_rope=(4, 6, 6)),
        (512, 4096), dict(width=1024, height=1024),
    ),
    "qwen": Model(
        ("QwenImagePipeline", "QwenImageTransformer2DModel", "AutoencoderKLQwenImage"), {},
        dict(num_layers=3), _HEADS | dict(axes_dims_rope=(4, 6, 6)),
        (64, 3584), dict(width=1024, height=1024, true_cfg_scale=1.0),
    ),
    "wan21": Model(
        ("WanPipeline", "WanTransformer3DModel", "AutoencoderKLWan"),
        dict(num_attention_heads=12, ffn_dim=8960, num_layers=30),
        dict(num_layers=3), _HEADS | dict(ffn_dim=32),
        (512, 4096), dict(width=832, height=480, num_frames=33, guidance_scale=5.0),
    ),
    "z_image": Model(
        ("ZImagePipeline", "ZImageTransformer2DModel", "AutoencoderKL"), {},
        dict(n_layers=3), dict(dim=48, n_heads=3, n_kv_heads=3, axes_dims=[4, 6, 6]),
        (64, 2560), dict(width=1024, height=1024, guidance_scale=0.0),
    ),
}  # fmt: skip


def _built(kind, settings, device, dtype):
    """With the types that `from_pretrained` would give its weights."""
    with init_empty_weights():
        model = getattr(diffusers, kind)(**settings)
    wide = set(model._keep_in_fp32_modules or ())
    weights = {
        name: torch.empty_like(
            weight, device=device, dtype=torch.float32 if wide & set(name.split(".")) else dtype
        )
        for name, weight in model.named_parameters()
    }
    model.load_state_dict(weights, strict=False, assign=True)
    seeded(model.to(device))
    for name, weight in model.named_parameters():
        if name.endswith("gamma"):
            weight.data.fill_(1)
    return model


def pipeline(name, size="full", device="cuda", dtype=torch.bfloat16):
    model = MODELS[name]
    kind, transformer, vae = model.classes
    settings = (
        model.full | {"full": {}, "short": model.short, "tiny": model.short | model.tiny}[size]
    )
    vae_settings = _VAES[vae][0] | (_VAES[vae][1] if size == "tiny" else {})
    encoders = ["text_encoder", "tokenizer"]
    encoders += [f"{part}_2" for part in encoders if name == "flux_dev"]
    pipe = getattr(diffusers, kind)(
        transformer=_built(transformer, settings, device, dtype),
        vae=_built(vae, vae_settings, device, dtype),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **dict.fromkeys(encoders),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, steps=2, **settings):
    """One call, with seeded noise in place of a prompt."""
    name, model = next(it for it in MODELS.items() if it[1].classes[0] == type(pipe).__name__)
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        dtype = pipe.vae.dtype
        return torch.randn(1, *shape, generator=generator).to(pipe._execution_device, dtype)

    prompts = {"prompt_embeds": noise(*model.prompt)}
    if name == "flux_dev":
        prompts["pooled_prompt_embeds"] = noise(768)
    elif name == "wan21":
        prompts["negative_prompt_embeds"] = noise(*model.prompt)
    elif name == "z_image":
        prompts["prompt_embeds"] = list(prompts["prompt_embeds"])
    settings = model.call | {"num_inference_steps": steps, "output_type": "pt"} | settings
    return pipe(**prompts, **settings, generator=generator, return_dict=False)[0]
