"""Describes the autoencoder of LTX-2 as rows of stages."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import comfy.ldm.lightricks.vae.causal_video_autoencoder as ltx
import comfy.ops
from torch import Tensor, nn

from warmstart.base.errors import Unsupported
from warmstart.vae import describe, stages
from warmstart.vae.describe import exactly, only_silu, require
from warmstart.vae.network import Network
from warmstart.vae.stages import Norm, Stage, total_scale
from warmstart.vae.video_ops import Edges
from warmstart.vae.video_stages import Bypassed, Fold, Unfold


def read(model: Any, decodes: bool) -> Network:
    part = exactly(model.decoder, ltx.Decoder) if decodes else exactly(model.encoder, ltx.Encoder)
    if decodes and (model.timestep_conditioning or part.timestep_conditioning):
        raise Unsupported("its decoder takes a timestep, which Warmstart has no kernels for")
    only_silu(part.conv_act)
    row = (
        stages.Convolution(_conv(part.conv_in)),
        *(s for block in (part.up_blocks if decodes else part.down_blocks) for s in _block(block)),
        stages.Convolution(_conv(part.conv_out), _norm(part.conv_norm_out)),
    )
    modes = {layer.padding_mode for layer in part.modules() if isinstance(layer, nn.Conv3d)}
    require(modes in ({"zeros"}, {"reflect"}), part)
    edges = Edges(mirrored="reflect" in modes, repeated=True, centred=decodes and not part.causal)
    channels, patch = part.conv_in.conv.in_channels, part.patch_size
    if decodes:
        return Network(
            model, "decode", row, channels, int(total_scale(row)) * patch, video=True, edges=edges,
            enter=model.per_channel_statistics.un_normalize,
            leave=partial(ltx.unpatchify, patch_size_hw=patch),
        )  # fmt: skip
    return Network(
        model, "encode", row, channels // patch**2, int(patch / total_scale(row)), video=True,
        edges=edges, enter=partial(ltx.patchify, patch_size_hw=patch), leave=partial(_means, model),
    )  # fmt: skip


def _means(model: Any, moments: Tensor) -> Any:
    return model.per_channel_statistics.normalize(moments[:, : model.encoder.latent_channels])


def _conv(layer: Any) -> Any:
    inner = exactly(exactly(layer, ltx.CausalConv3d).conv, comfy.ops.disable_weight_init.Conv3d)
    require((inner.kernel_size[0], inner.stride[0], inner.padding[0]) == (3, 1, 0), layer)
    return describe.convolution(inner)


def _norm(layer: Any) -> Norm:
    require(exactly(layer, ltx.PixelNorm).dim == 1, layer)
    return Norm(layer, (), eps=layer.eps)


def _block(block: Any) -> Iterator[Stage]:
    if type(block) is ltx.UNetMidBlock3D:
        yield from map(_residual, block.res_blocks)
        return
    exactly(block, ltx.SpaceToDepthDownsample, ltx.DepthToSpaceUpsample)
    conv, stride = stages.Convolution(_conv(block.conv)), tuple(block.stride)
    require(set(stride) <= {1, 2} and stride[1] == stride[2], block)
    if type(block) is ltx.SpaceToDepthDownsample:
        yield Bypassed((conv, Fold(stride)), Fold(stride, block.group_size))
    elif block.residual:
        copies = conv.layer.out_channels // conv.layer.in_channels
        yield Bypassed((conv, Unfold(stride)), Unfold(stride, copies=copies))
    else:
        yield from (conv, Unfold(stride))


def _residual(block: Any) -> Stage:
    only_silu(exactly(block, ltx.ResnetBlock3D).non_linearity, block.dropout)
    require(not (block.inject_noise or block.timestep_conditioning), block)
    for layer in (block.norm3, block.conv_shortcut):
        exactly(layer, nn.Identity)
    return stages.Residual(
        _norm(block.norm1), _conv(block.conv1), _norm(block.norm2), _conv(block.conv2)
    )
