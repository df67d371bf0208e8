"""Describes ComfyUI's autoencoders as rows of stages. Each is checked against the original."""

import types
from collections.abc import Iterator
from functools import partial
from typing import Any

import comfy.ldm.lightricks.vae.causal_video_autoencoder as ltx
import comfy.ldm.minimax.vae as h3
import comfy.ldm.modules.diffusionmodules.model as image
import comfy.ldm.wan.vae as wan
import comfy.ldm.wan.vae2_2 as wan22
import comfy.ops
from comfy.ldm.models.autoencoder import AutoencoderKL, AutoencodingEngine
from torch import Tensor, nn

from warmstart.base.errors import Unsupported
from warmstart.base.packages import LIBRARIES, package_of
from warmstart.vae import describe, stages
from warmstart.vae.describe import exactly, only_silu, require
from warmstart.vae.network import Network
from warmstart.vae.stages import Norm, Stage, total_scale
from warmstart.vae.video_stages import Bypassed, Fold, MergeFrames, SpreadFrames, Unfold

from . import vae_h3, vae_ltx, vae_regions

_OPS = comfy.ops.disable_weight_init
_ATTENTIONS = (image.pytorch_attention, image.xformers_attention, image.normal_attention)
_NAMES = {
    AutoencoderKL: "image",
    AutoencodingEngine: "image",
    wan.WanVAE: "Wan 2.1",
    wan22.WanVAE: "Wan 2.2",
    ltx.VideoVAE: "LTX",
    h3.MiniMaxH3VideoVAE: "MiniMax H3",
}


def family_name(model: object) -> str | None:
    if type(model) in _NAMES:
        return _NAMES[type(model)]
    halves = (vae_regions.transformer_of(model, decodes) for decodes in (True, False))
    return "transformer" if any(half is not None for half in halves) else None


def require_own_functions() -> None:
    """The stages do the work of these modules' functions, so they would ignore a replacement."""
    for module in (image, wan, wan22, ltx, h3):
        for name, value in vars(module).items():
            if isinstance(value, types.FunctionType):
                package = package_of(value.__globals__.get("__name__"))
                if package not in ("comfy", "einops", *LIBRARIES):
                    raise Unsupported(f"other code replaced {module.__name__}.{name}")


def read(model: Any, *, decodes: bool) -> Network:
    if family_name(model) == "image":
        return _image_network(model.decoder if decodes else model.encoder, decodes)
    if type(model) in (wan.WanVAE, wan22.WanVAE):
        return _video_network(model, decodes)
    if type(model) is ltx.VideoVAE:
        return vae_ltx.read(model, decodes)
    if type(model) is h3.MiniMaxH3VideoVAE and not decodes:
        return vae_h3.read_encoder(model)
    raise Unsupported(f"Warmstart has no kernels for its {'decoder' if decodes else 'encoder'}")


def _conv(layer: Any, side: int = 3, stride: int = 1) -> Any:
    describe.convolution(exactly(layer, _OPS.Conv2d, wan.CausalConv3d), side, stride)
    if type(layer) is wan.CausalConv3d:
        causal = layer._padding == layer.kernel_size[0] - 1 or layer.stride[0] == 2
        require(causal and layer.padding_mode == "zeros", layer)
    return layer


def _norm(layer: Any) -> Norm:
    if type(layer) is wan.RMS_norm:
        require(layer.bias is None and layer.scale == len(layer.gamma) ** 0.5, layer)
        return Norm(layer, ("gamma",))
    return describe.group_norm(exactly(layer, _OPS.GroupNorm))


def _attention(block: Any) -> Stage:
    require(block.optimized_attention in _ATTENTIONS, block)
    if type(block) is wan.AttentionBlock:
        return stages.Attention(_norm(block.norm), (_conv(block.to_qkv, 1),), _conv(block.proj, 1))
    exactly(block, image.AttnBlock)
    *projections, out = (_conv(layer, 1) for layer in (block.q, block.k, block.v, block.proj_out))
    return stages.Attention(_norm(block.norm), tuple(projections), out)


def _image_network(part: Any, decodes: bool) -> Network:
    exactly(part, image.Decoder if decodes else image.Encoder)
    require(not getattr(part, "tanh_out", False), part)
    middle = [_resnet(part.mid.block_1), _attention(part.mid.attn_1), _resnet(part.mid.block_2)]
    levels = [s for level in (part.up[::-1] if decodes else part.down) for s in _level(level)]
    row = (
        stages.Convolution(_conv(part.conv_in)),
        *(middle + levels if decodes else levels + middle),
        stages.Convolution(_conv(part.conv_out), _norm(part.norm_out)),
    )
    return describe.image_network(part, row)


def _level(level: Any) -> Iterator[Stage]:
    for index, block in enumerate(level.block):
        yield _resnet(block)
        if level.attn:
            yield _attention(level.attn[index])
    if hasattr(level, "upsample"):
        require(exactly(level.upsample, image.Upsample).scale_factor == 2, level.upsample)
        yield stages.Upsample(_conv(level.upsample.conv))
    if hasattr(level, "downsample"):
        yield stages.Downsample(_conv(exactly(level.downsample, image.Downsample).conv, stride=2))


def _resnet(block: Any) -> Stage:
    only_silu(exactly(block, image.ResnetBlock).swish, block.dropout)
    same = block.in_channels == block.out_channels
    return stages.Residual(
        _norm(block.norm1), _conv(block.conv1), _norm(block.norm2), _conv(block.conv2),
        None if same else _conv(block.nin_shortcut, 1),
    )  # fmt: skip


def _video_network(model: Any, decodes: bool) -> Network:
    source = wan if type(model) is wan.WanVAE else wan22
    patch = 1 if source is wan else getattr(model, "patch_size", 2)
    if decodes:
        part = exactly(model.decoder, source.Decoder3d)
        row = (
            stages.Convolution(_conv(model.conv2, 1)),
            stages.Convolution(_conv(part.conv1)),
            *_video_stages([*part.middle, *part.upsamples]),
            _video_head(*part.head),
        )
        return Network(
            model, "decode", row, model.conv2.in_channels, int(total_scale(row)) * patch,
            video=True, leave=partial(wan22.unpatchify, patch_size=patch),
        )  # fmt: skip
    part = exactly(model.encoder, source.Encoder3d)
    row = (
        stages.Convolution(_conv(part.conv1)),
        *_video_stages([*part.downsamples, *part.middle]),
        _video_head(*part.head),
        stages.Convolution(_conv(model.conv1, 1)),
    )
    return Network(
        model, "encode", row, part.conv1.in_channels // patch**2, int(patch / total_scale(row)),
        video=True, enter=partial(wan22.patchify, patch_size=patch), leave=_means,
    )  # fmt: skip


def _means(moments: Tensor) -> Tensor:
    return moments.chunk(2, 1)[0].contiguous()


def _video_head(norm: Any, activation: Any, conv: Any) -> Stage:
    only_silu(activation)
    return stages.Convolution(_conv(conv), _norm(norm))


def _video_stages(blocks: Any) -> Iterator[Stage]:
    for block in blocks:
        if type(block) is wan.AttentionBlock:
            yield _attention(block)
        elif type(block) in (wan.Resample, wan22.Resample):
            yield from _resample(block)
        elif type(block) is wan22.Down_ResidualBlock:
            bypass = exactly(block.avg_shortcut, wan22.AvgDown3D)
            inner = tuple(_video_stages(block.downsamples))
            yield Bypassed(inner, Fold(_block_of(bypass), bypass.group_size))
        elif type(block) is wan22.Up_ResidualBlock:
            inner = tuple(_video_stages(block.upsamples))
            if block.avg_shortcut is None:
                yield from inner
            else:
                bypass = exactly(block.avg_shortcut, wan22.DupUp3D)
                yield Bypassed(inner, Unfold(_block_of(bypass), bypass.repeats))
        else:
            yield _video_residual(exactly(block, wan.ResidualBlock, wan22.ResidualBlock))


def _block_of(bypass: Any) -> tuple[int, ...]:
    return bypass.factor_t, bypass.factor_s, bypass.factor_s


def _video_residual(block: Any) -> Stage:
    first_norm, first_silu, first, second_norm, second_silu, dropout, second = block.residual
    only_silu(first_silu)
    only_silu(second_silu, dropout)
    shortcut = None if type(block.shortcut) is nn.Identity else _conv(block.shortcut, 1)
    return stages.Residual(
        _norm(first_norm), _conv(first), _norm(second_norm), _conv(second), shortcut
    )


def _resample(block: Any) -> Iterator[Stage]:
    before, conv = block.resample
    if block.mode == "upsample3d":
        yield SpreadFrames(_conv(block.time_conv, 1))
    if block.mode.startswith("up"):
        doubles = exactly(before, nn.Upsample).scale_factor == (2, 2)
        require(doubles and before.mode.startswith("nearest"), before)
        yield stages.Upsample(_conv(conv))
    else:
        require(exactly(before, nn.ZeroPad2d).padding == (0, 1, 0, 1), before)
        yield stages.Downsample(_conv(conv, stride=2))
    if block.mode == "downsample3d":
        yield MergeFrames(_conv(block.time_conv, 1))
