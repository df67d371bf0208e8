"""Describes the autoencoders of Wan 2.1, Wan 2.2 and Qwen-Image as rows of stages."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from diffusers.models.autoencoders import autoencoder_kl_qwenimage as qwen
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

from ..vae import describe, stages
from ..vae.describe import exactly, only_silu, require
from ..vae.network import Network
from ..vae.stages import Norm, Stage, total_scale, total_time_scale
from ..vae.video_stages import Bypassed, Fold, MergeFrames, SpreadFrames, Unfold

KINDS = wan.AutoencoderKLWan, qwen.AutoencoderKLQwenImage
_FRAMES_AT_ONCE = 4  # that its `_encode` gives the encoder


def read(parts: Any, *, decodes: bool, patch: int) -> Network:
    """`parts` are the half, and the convolution between it and the latent."""
    half, outer = parts
    exactly(half, *_both("Decoder3d" if decodes else "Encoder3d"))
    only_silu(half.nonlinearity)
    first, latent = stages.Convolution(_conv(half.conv_in)), stages.Convolution(_conv(outer, 1))
    last = stages.Convolution(_conv(half.conv_out), _norm(half.norm_out))
    if decodes:
        row = latent, first, *_stages([half.mid_block, *half.up_blocks]), last
        factor, leave = int(total_scale(row)) * patch, partial(_pixels, patch)
        return Network(parts, "_decode", row, outer.in_channels, factor, video=True, leave=leave)
    row = first, *_stages([*half.down_blocks, half.mid_block]), last, latent
    require(total_time_scale(row).denominator == _FRAMES_AT_ONCE, half)
    return Network(
        parts, "_encode", row, half.conv_in.in_channels // patch**2, int(patch / total_scale(row)),
        video=True, enter=partial(wan.patchify, patch_size=patch), leave=Tensor.contiguous,
    )  # fmt: skip


def _pixels(patch: int, x: Tensor) -> Tensor:
    pixels: Tensor = wan.unpatchify(x, patch)
    return pixels.contiguous().clamp_(-1, 1)


def _both(name: str) -> tuple[type, ...]:
    """Qwen-Image has its own copy of each of Wan 2.1's classes."""
    return getattr(wan, f"Wan{name}"), getattr(qwen, f"QwenImage{name}")


def _conv(layer: Any, side: int = 3, stride: int = 1) -> Any:
    if type(layer) is nn.Conv2d:
        return describe.convolution(layer, side, stride)
    frames = exactly(layer, *_both("CausalConv3d")).kernel_size[0]
    before = frames - 1 if layer.stride[0] == 1 else 0
    require(tuple(layer._padding) == (*[side // 2] * 4, before, 0), layer)
    require(layer.padding_mode == "zeros", layer)
    return describe.convolution(layer, side, pads=False)


def _norm(layer: Any) -> Norm:
    exactly(layer, *_both("RMS_norm"))
    require(layer.channel_first and layer.scale == len(layer.gamma) ** 0.5, layer)
    require(not isinstance(layer.bias, Tensor) and layer.bias == 0, layer)
    return Norm(layer, ("gamma",))


def _stages(blocks: Any) -> Iterator[Stage]:
    for block in (block for block in blocks if block is not None):
        kind = type(block)
        if kind in _both("AttentionBlock"):
            projections = (_conv(block.to_qkv, 1),)
            yield stages.Attention(_norm(block.norm), projections, _conv(block.proj, 1))
        elif kind in _both("Resample"):
            yield from _resample(block)
        elif kind in _both("MidBlock"):
            pairs = zip(block.attentions, block.resnets[1:], strict=True)
            yield from _stages([block.resnets[0], *(it for pair in pairs for it in pair)])
        elif kind in _both("UpBlock"):
            yield from _stages([*block.resnets, *(block.upsamplers or ())])
        elif kind is wan.WanResidualDownBlock:
            bypass = exactly(block.avg_shortcut, wan.AvgDown3D)
            inner = tuple(_stages([*block.resnets, block.downsampler]))
            yield Bypassed(inner, Fold(_block_of(bypass), bypass.group_size))
        elif kind is wan.WanResidualUpBlock:
            inner, bypass = tuple(_stages([*block.resnets, block.upsampler])), block.avg_shortcut
            if bypass is None:
                yield from inner
            else:
                exactly(bypass, wan.DupUp3D)
                yield Bypassed(inner, Unfold(_block_of(bypass), bypass.repeats))
        else:
            yield _residual(exactly(block, *_both("ResidualBlock")))


def _block_of(bypass: Any) -> tuple[int, ...]:
    return bypass.factor_t, bypass.factor_s, bypass.factor_s


def _residual(block: Any) -> Stage:
    only_silu(block.nonlinearity, block.dropout)
    shortcut = None if type(block.conv_shortcut) is nn.Identity else _conv(block.conv_shortcut, 1)
    return stages.Residual(
        _norm(block.norm1), _conv(block.conv1), _norm(block.norm2), _conv(block.conv2), shortcut
    )


def _resample(block: Any) -> Iterator[Stage]:
    before, conv = exactly(block.resample, nn.Sequential)
    if block.mode == "upsample3d":
        yield SpreadFrames(_conv(block.time_conv, 1))
    if block.mode.startswith("up"):
        doubles = exactly(before, *_both("Upsample")).scale_factor == (2, 2)
        require(doubles and before.mode.startswith("nearest"), before)
        yield stages.Upsample(_conv(conv))
    else:
        require(exactly(before, nn.ZeroPad2d).padding == (0, 1, 0, 1), before)
        yield stages.Downsample(_conv(conv, stride=2))
    if block.mode == "downsample3d":
        yield MergeFrames(_conv(block.time_conv, 1))
