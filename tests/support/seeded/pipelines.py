"""Diffusers' own pipelines with seeded weights and no text encoders, tiny or at full size."""

import diffusers
import torch
from peft import LoraConfig, get_peft_model_state_dict

_TINY_UNET = dict(
    block_out_channels=(32, 32), layers_per_block=1, cross_attention_dim=16, attention_head_dim=2,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
)  # fmt: skip
_XL = dict(use_linear_projection=True, addition_embed_type="text_time")
_TINY_XL = dict(addition_time_embed_dim=2, projection_class_embeddings_input_dim=20)
_FULL_XL = dict(
    sample_size=128, block_out_channels=(320, 640, 1280), cross_attention_dim=2048,
    attention_head_dim=(5, 10, 20), transformer_layers_per_block=(1, 2, 10),
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    addition_time_embed_dim=256, projection_class_embeddings_input_dim=2816,
)  # fmt: skip


def seeded(model, seed=0):
    """No layer is left at zero."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
    for name, weight in model.named_parameters():
        values = weight.data.normal_(generator=generator)
        if weight.ndim <= 1:
            values.mul_(0.1).add_(name.endswith("weight"))
        else:
            values /= weight[0].numel() ** 0.5
    return model.eval()


def _vae(widths=(32, 32), layers=1, **settings):
    kinds = {"down_block_types": "DownEncoderBlock2D", "up_block_types": "UpDecoderBlock2D"}
    settings |= {name: (kind,) * len(widths) for name, kind in kinds.items()}
    return seeded(
        diffusers.AutoencoderKL(block_out_channels=widths, layers_per_block=layers, **settings)
    )


def _without(*names):
    return dict.fromkeys(f"{kind}{n}" for n in names for kind in ("text_encoder", "tokenizer"))


def sd15(controlnet=False):
    parts = dict(
        vae=_vae(), unet=seeded(diffusers.UNet2DConditionModel(**_TINY_UNET)), **_without(""),
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1), safety_checker=None,
        feature_extractor=None, requires_safety_checker=False,
    )  # fmt: skip
    if not controlnet:
        return diffusers.StableDiffusionPipeline(**parts)
    net = diffusers.ControlNetModel.from_unet(
        parts["unet"], conditioning_embedding_out_channels=(8, 8)
    )
    return diffusers.StableDiffusionControlNetPipeline(controlnet=seeded(net, 1), **parts)


def sdxl(full=False):
    settings = _FULL_XL if full else _TINY_UNET | _TINY_XL
    return diffusers.StableDiffusionXLPipeline(
        vae=_vae((128, 256, 512, 512), 2, sample_size=1024) if full else _vae(),
        unet=seeded(diffusers.UNet2DConditionModel(**_XL, **settings)),
        scheduler=diffusers.EulerDiscreteScheduler(), add_watermarker=False, **_without("", "_2"),
    )  # fmt: skip


def sd3():
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16, in_channels=4, out_channels=4, num_layers=3, attention_head_dim=8,
        num_attention_heads=2, joint_attention_dim=16, caption_projection_dim=16,
        pooled_projection_dim=8, pos_embed_max_size=32,
    )  # fmt: skip
    return diffusers.StableDiffusion3Pipeline(
        transformer=seeded(transformer), vae=_vae(shift_factor=0.1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), **_without("", "_2", "_3"),
    )  # fmt: skip


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=2, num_single_layers=2, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=16, pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    return diffusers.FluxPipeline(
        transformer=seeded(transformer), vae=_vae(shift_factor=0.1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), **_without("", "_2"),
    )  # fmt: skip


def denoiser(pipe):
    return getattr(pipe, "unet", None) or pipe.transformer


def image(pipe, seed=0, tokens=5, **settings):
    """One call, with seeded noise in place of a prompt."""
    model, generator = denoiser(pipe), torch.Generator().manual_seed(seed)
    width = model.config.get("cross_attention_dim") or model.config.joint_attention_dim
    shapes = {"prompt_embeds": (1, tokens, width)}
    if "XL" in type(pipe).__name__ or hasattr(pipe, "transformer"):
        shapes["pooled_prompt_embeds"] = (1, 1280 if width == 2048 else 8)
    if "Flux" not in type(pipe).__name__:
        shapes |= {f"negative_{name}": shape for name, shape in shapes.items()}
    prompts = {
        name: torch.randn(shape, generator=generator).to(pipe._execution_device, model.dtype)
        for name, shape in shapes.items()
    }
    pipe.set_progress_bar_config(disable=True)
    defaults = {"height": 16, "width": 24, "num_inference_steps": 2, "output_type": "pt"}
    return pipe(**prompts, generator=generator, **defaults | settings).images


def lora(make, rank, targets, seed=0, **settings):
    """A LoRA for the pipelines that `make` builds, as `load_lora_weights` takes them."""
    pipe = make()
    model, prefix = denoiser(pipe), "unet" if hasattr(pipe, "unet") else "transformer"
    model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, **settings))
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{prefix}.{name}": ("magnitude" in name)
        + torch.randn(weight.shape, generator=generator) * 0.1
        for name, weight in get_peft_model_state_dict(model).items()
    }
