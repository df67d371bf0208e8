"""Describes the autoencoders of LTX-Video and LTX-2 as rows of stages."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_ltx as ltx
from diffusers.models.autoencoders import autoencoder_kl_ltx2 as ltx2
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from ..base.errors import Unsupported
from ..vae import stages
from ..vae.describe import exactly, only_silu, require
from ..vae.image_ops import ImageOps
from ..vae.network import Network
from ..vae.stages import Features, Norm, Shape, Stage, total_scale
from ..vae.video_ops import Edges
from ..vae.video_stages import Bypassed, Fold, Unfold
from .vae_ltx_time import TimedNetwork

KINDS = ltx.AutoencoderKLLTXVideo, ltx2.AutoencoderKLLTX2Video


@dataclass(frozen=True)
class _NormedShortcut(stages.Residual):
    """Its shortcut begins with a layer norm."""

    shortcut_norm: Any = None

    def footprint(self, given: Shape) -> int:
        return super().footprint(given) + given.size

    def forward(self, ops: ImageOps, x: Features) -> Features:
        given = x.with_bias()
        weight, bias = (w.to(given.dtype) for w in ops.weights.of_norm(Norm(self.shortcut_norm)))
        normed = F.layer_norm(given, weight.shape, weight, bias, self.shortcut_norm.eps)
        skip = ops.project(self.shortcut, Features(normed))
        del given, normed
        h = ops.convolve(self.first, x, self.first_norm, keep=True)  # a bypass may share it
        return ops.add_skip(self, ops.convolve(self.second, h, self.second_norm), skip)


def takes_timestep(half: nn.Module) -> bool:
    return getattr(half, "time_embedder", None) is not None


def read(half: Any, *, decodes: bool) -> Network:
    exactly(half, *_both("Decoder3d" if decodes else "Encoder3d"))
    is_timed = takes_timestep(half)
    for layer in half.modules():  # all of them take it, or none does
        for name in ("time_embedder", "scale_shift_table"):
            require(
                not hasattr(layer, name) or (getattr(layer, name) is not None) == is_timed, layer
            )
    require(half.patch_size_t == 1, half)
    only_silu(half.conv_act)
    blocks = [half.mid_block, *half.up_blocks] if decodes else [*half.down_blocks, half.mid_block]
    row = (
        stages.Convolution(_conv(half.conv_in)),
        *_stages(blocks),
        stages.Convolution(_conv(half.conv_out), _norm(half.norm_out)),
    )
    channels, patch, edges = half.conv_in.conv.in_channels, half.patch_size, _edges(half)
    if decodes:
        return (TimedNetwork if is_timed else Network)(
            half, "forward", row, channels, int(total_scale(row)) * patch, video=True, edges=edges,
            leave=partial(unpatchify, patch_size=patch),
        )  # fmt: skip
    require(not edges.centred, half)
    return Network(
        half, "forward", row, channels // patch**2, int(patch / total_scale(row)), video=True,
        edges=edges, enter=partial(patchify, patch_size=patch), leave=_moments,
    )  # fmt: skip


def _moments(x: Tensor) -> Tensor:
    """All channels of the latent share the one variance that follows them."""
    return torch.cat([x, x[:, -1:].expand(-1, x.shape[1] - 2, -1, -1, -1)], 1).contiguous()


def _both(name: str) -> tuple[type, ...]:
    return getattr(ltx, f"LTXVideo{name}"), getattr(ltx2, f"LTX2Video{name}")


def _edges(half: Any) -> Edges:
    """LTX-Video's layers know whether they are causal, and LTX-2's are told by their half."""
    layers = [layer for layer in half.modules() if type(layer) in _both("CausalConv3d")]
    causal = {getattr(it, "is_causal", getattr(half, "is_causal", None)) for it in layers}
    modes = {layer.conv.padding_mode for layer in layers}
    require(len(causal) == 1 and modes in ({"zeros"}, {"reflect"}), half)
    is_strided = any(layer.conv.stride != (1, 1, 1) for layer in layers)
    require(modes == {"zeros"} or not is_strided, half)
    return Edges(mirrored="reflect" in modes, repeated=True, centred=not causal.pop())


def _conv(layer: Any, side: int = 3, stride: int = 1) -> Any:
    inner = layer if side == 1 and type(layer) is nn.Conv3d else None
    inner = inner or exactly(exactly(layer, *_both("CausalConv3d")).conv, nn.Conv3d)
    geometry = (side,) * 3, (stride,) * 3, (0, side // 2, side // 2), (1, 1, 1), 1
    found = inner.kernel_size, inner.stride, inner.padding, inner.dilation, inner.groups
    require(found == geometry and inner.bias is not None, layer)
    return inner


def _norm(layer: Any) -> Norm:
    if type(exactly(layer, RMSNorm, ltx2.PerChannelRMSNorm)) is RMSNorm:
        require(layer.weight is None, layer)
    else:
        require(layer.channel_dim == 1, layer)
    return Norm(layer, (), eps=layer.eps)


def _stages(blocks: Any) -> Iterator[Stage]:
    for block in (block for block in blocks if block is not None):
        kind = type(block)
        if kind in _both("MidBlock3d"):
            yield from _stages(block.resnets)
        elif kind in _both("UpBlock3d"):
            yield from _stages([block.conv_in, *(block.upsamplers or ()), *block.resnets])
        elif kind in (*_both("DownBlock3D"), ltx.LTXVideo095DownBlock3D):
            last = getattr(block, "conv_out", None)
            yield from _stages([*block.resnets, *(block.downsamplers or ()), last])
        elif kind in _both("CausalConv3d"):
            yield stages.Downsample(_conv(block, stride=2))
        elif kind in _both("ResnetBlock3d"):
            yield _residual(block)
        else:
            yield from _resample(exactly(block, *_both("Downsampler3d"), *_both("Upsampler3d")))


def _resample(block: Any) -> Iterator[Stage]:
    conv, stride = stages.Convolution(_conv(block.conv)), tuple(block.stride)
    require(set(stride) <= {1, 2} and stride[1] == stride[2], block)
    if type(block) in _both("Downsampler3d"):
        yield Bypassed((conv, Fold(stride)), Fold(stride, block.group_size))
    elif block.residual:
        copies = conv.layer.out_channels // conv.layer.in_channels
        yield Bypassed((conv, Unfold(stride)), Unfold(stride, copies=copies))
    else:
        yield from (conv, Unfold(stride))


def _residual(block: Any) -> Stage:
    only_silu(block.nonlinearity, block.dropout)
    if block.per_channel_scale1 is not None or block.per_channel_scale2 is not None:
        raise Unsupported("its decoder adds random noise")
    layers = _norm(block.norm1), _conv(block.conv1), _norm(block.norm2), _conv(block.conv2)
    if block.norm3 is block.conv_shortcut is None:
        return stages.Residual(*layers)
    require(exactly(block.norm3, nn.LayerNorm).bias is not None, block)
    return _NormedShortcut(*layers, _conv(block.conv_shortcut, 1), block.norm3)
