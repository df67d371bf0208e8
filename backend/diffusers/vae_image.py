"""Describes the halves of AutoencoderKL, which Flux 2's VAE has too, as rows of stages."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets import unet_2d_blocks as blocks
from diffusers.models.upsampling import Upsample2D
from torch import nn

from ..vae import describe, stages
from ..vae.describe import exactly, only_silu, require
from ..vae.network import Network
from ..vae.stages import Norm, Stage


def read(part: Any) -> Network:
    decodes = type(exactly(part, Encoder, Decoder)) is Decoder
    levels = [s for b in (part.up_blocks if decodes else part.down_blocks) for s in _level(b)]
    middle = list(_middle(exactly(part.mid_block, blocks.UNetMidBlock2D)))
    only_silu(part.conv_act)
    row = [
        stages.Convolution(_conv(part.conv_in)),
        *(middle + levels if decodes else levels + middle),
        stages.Convolution(_conv(part.conv_out), _norm(part.conv_norm_out)),
    ]
    return describe.image_network(part, row)


def _conv(layer: Any, side: int = 3, stride: int = 1) -> Any:
    return describe.convolution(exactly(layer, nn.Conv2d), side, stride)


def _norm(layer: Any) -> Norm:
    return describe.group_norm(exactly(layer, nn.GroupNorm))


def _middle(block: Any) -> Iterator[Stage]:
    yield _resnet(block.resnets[0])
    for attention, resnet in zip(block.attentions, block.resnets[1:], strict=True):
        if attention is not None:
            yield _attention(exactly(attention, Attention))
        yield _resnet(resnet)


def _attention(block: Any) -> Stage:
    exactly(block.processor, AttnProcessor2_0)
    require(
        (block.heads, block.rescale_output_factor, block.residual_connection) == (1, 1, 1), block
    )
    require(block.spatial_norm is block.norm_q is block.norm_k is None, block)
    *projections, out = layers = (block.to_q, block.to_k, block.to_v, block.to_out[0])
    require(all(exactly(layer, nn.Linear).bias is not None for layer in layers), block)
    require(not (block.to_out[1].p and block.training), block)
    return stages.Attention(_norm(block.group_norm), tuple(projections), out)


def _level(block: Any) -> Iterator[Stage]:
    yield from map(
        _resnet, exactly(block, blocks.UpDecoderBlock2D, blocks.DownEncoderBlock2D).resnets
    )
    for layer in getattr(block, "upsamplers", None) or ():
        usual = exactly(layer, Upsample2D).interpolate and layer.use_conv and layer.norm is None
        require(usual, layer)
        yield stages.Upsample(_conv(layer.conv))
    for layer in getattr(block, "downsamplers", None) or ():
        require(exactly(layer, Downsample2D).norm is None and layer.padding == 0, layer)
        yield stages.Downsample(_conv(layer.conv, stride=2))


def _resnet(block: Any) -> Stage:
    only_silu(exactly(block, ResnetBlock2D).nonlinearity, block.dropout)
    require(block.upsample is block.downsample is block.time_emb_proj is None, block)
    require(block.output_scale_factor == 1 and block.time_embedding_norm != "scale_shift", block)
    shortcut = None if block.conv_shortcut is None else _conv(block.conv_shortcut, 1)
    return stages.Residual(
        _norm(block.norm1), _conv(block.conv1), _norm(block.norm2), _conv(block.conv2), shortcut
    )
