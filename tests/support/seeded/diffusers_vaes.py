"""Diffusers' newer autoencoders, tiny and with seeded weights."""

import diffusers

from support.seeded.pipelines import seeded

_WAN = dict(base_dim=8, z_dim=4, dim_mult=[1, 2, 2, 2], num_res_blocks=1)
_LTX = dict(latent_channels=8, patch_size=2)
_LTX_VIDEO = _LTX | dict(
    block_out_channels=(8, 16, 16), decoder_block_out_channels=(8, 16, 16),
    layers_per_block=(1,) * 4, decoder_layers_per_block=(1,) * 4,
    spatio_temporal_scaling=(True, True, False),
    decoder_spatio_temporal_scaling=(True, True, False),
    down_block_types=("LTXVideoDownBlock3D",) * 3,
)  # fmt: skip
SETTINGS = {
    "Wan 2.1": ("AutoencoderKLWan", _WAN),
    "Wan 2.2": ("AutoencoderKLWan", _WAN | dict(
        is_residual=True, patch_size=2, in_channels=12, out_channels=12, scale_factor_spatial=16,
    )),
    "Qwen-Image": ("AutoencoderKLQwenImage", _WAN),
    "Flux 2": ("AutoencoderKLFlux2", dict(
        block_out_channels=(32, 32), layers_per_block=1, latent_channels=4,
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2,
    )),
    "LTX-Video 0.9": ("AutoencoderKLLTXVideo", _LTX_VIDEO),
    "LTX-Video 0.9.5": ("AutoencoderKLLTXVideo", _LTX_VIDEO | dict(
        down_block_types=("LTXVideo095DownBlock3D",) * 2, spatio_temporal_scaling=(True, True),
        block_out_channels=(8, 16, 32), downsample_type=("spatial", "spatiotemporal"),
        timestep_conditioning=True, decoder_block_out_channels=(16,) * 3,
    )),
    "LTX-2": ("AutoencoderKLLTX2Video", _LTX | dict(
        block_out_channels=(16, 32, 64), down_block_types=("LTX2VideoDownBlock3D",) * 3,
        layers_per_block=(1,) * 4, spatio_temporal_scaling=(True,) * 3,
        downsample_type=("spatial", "temporal", "spatiotemporal"),
        decoder_block_out_channels=(16, 32), decoder_layers_per_block=(1,) * 3,
        decoder_spatio_temporal_scaling=(True,) * 2, decoder_inject_noise=(False,) * 3,
        upsample_type=("spatiotemporal",) * 2, upsample_residual=(True,) * 2,
        upsample_factor=(2, 2), decoder_causal=False,
    )),
}  # fmt: skip


def vae(name):
    kind, settings = SETTINGS[name]
    model = seeded(getattr(diffusers, kind)(**settings))
    for name, weight in model.named_parameters():
        if name.endswith("gamma"):
            weight.data.mul_(0.1).add_(1)
        elif name.endswith("timestep_scale_multiplier"):
            weight.data.fill_(1000)
    return model
