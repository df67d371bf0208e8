"""The video and Flux 2 autoencoders, at their published sizes and narrow. `models` writes them."""

import json
from functools import partial
from unittest.mock import patch

import torch


def _flux2(decoder_width=128):
    from comfy.ldm.models.autoencoder import AutoencoderKL

    settings = dict(
        double_z=True, z_channels=32, resolution=256, in_channels=3, out_ch=3, ch=128,
        ch_mult=[1, 2, 4, 4], num_res_blocks=2, attn_resolutions=[], dropout=0.0,
        batch_norm_latent=True,
    )  # fmt: skip
    decoder = settings | {"ch": decoder_width}
    return AutoencoderKL(ddconfig=settings, decoder_ddconfig=decoder, embed_dim=32)


def _levels(depths, changes):
    """Groups of residual blocks with a change of size between them, from the pixels' side."""
    groups = [["res_x", {"num_layers": depth}] for depth in depths]
    return [block for pair in zip(groups, [*changes, None], strict=True) for block in pair if block]


def ltx_settings(width=128, depths=(4, 6, 4, 2, 2), *, older=False, **others):
    """LTX-2.3's. The `older` decoder, LTX-2's, mirrors its edges and has residual upsampling."""
    kinds = ("compress_space", "compress_time", "compress_all", "compress_all")
    down = [[f"{kind}_res", {"multiplier": n}] for kind, n in zip(kinds, (2, 2, 2, 1), strict=True)]
    up = [[kind, {"multiplier": n}] for kind, n in zip(kinds, (2, 2, 1, 2), strict=True)]
    if older:
        up = [["compress_all", {"residual": True, "multiplier": 2}]] * 3
    return {
        "dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm",
        "latent_log_var": "uniform", "encoder_base_channels": width, "decoder_base_channels": width,
        "encoder_blocks": _levels(depths, down), "decoder_blocks": _levels(depths[older:], up),
        **({} if older else {"spatial_padding_mode": "zeros"}), **others,
    }  # fmt: skip


def ltx(settings):
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE

    return VideoVAE(config=settings)


def h3(width=128, blocks=36, heads=32, **settings):
    from comfy.ldm.minimax import vae

    decoder = partial(vae.ViT3DDecoder, num_layers=blocks, heads=heads)
    with patch.object(vae, "ViT3DDecoder", decoder):
        return vae.MiniMaxH3VideoVAE(ch=width, **settings)


def _shapes(build):
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in build().state_dict().items()}


_LTX = {"ltx2_vae": ltx_settings(), "small_ltx2_vae": ltx_settings(8, (1,) * 5)}
_MODELS = {
    "flux2_vae": (_flux2, torch.bfloat16),
    "flux2_small_decoder_vae": (partial(_flux2, 96), torch.bfloat16),
    "h3_vae": (h3, torch.float16),  # ComfyUI's loader takes no other size
    **{name: (partial(ltx, settings), torch.bfloat16) for name, settings in _LTX.items()},
}
FILES = {name: ("vae", partial(_shapes, build), kind) for name, (build, kind) in _MODELS.items()}
METADATA = {name: {"config": json.dumps({"vae": settings})} for name, settings in _LTX.items()}
#: The ends of the names of statistics that must be positive.
SPREADS = ("running_var", "std-of-means", "latents_std")
