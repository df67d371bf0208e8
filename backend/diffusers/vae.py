"""Stands in for the two halves of diffusers' AutoencoderKL, described as rows of stages."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets import unet_2d_blocks as blocks
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from ..base.errors import Unsupported
from ..base.options import Options
from ..base.override import StandIn
from ..threads.turn import BUSY
from ..vae import describe, reports, stages
from ..vae.describe import exactly, only_silu, require
from ..vae.network import Network
from ..vae.runner import VaeRunner
from ..vae.stages import Norm, Stage
from .host import DiffusersHost
from .process import engine


def stand_ins(vae: Any, options: Options) -> list[StandIn]:
    halves = [half for half in (getattr(vae, "encoder", None), vae.decoder) if half is not None]
    if not options.uses("kernels"):
        return []
    return [StandIn(half, "forward", _Half(vae, options).call) for half in halves]


class _Half:
    def __init__(self, vae: nn.Module, options: Options) -> None:
        self._options = options
        # What it knows of the half refers to the half, so it goes with the VAE.
        self._vae = weakref.ref(vae)
        self._speedups = weakref.WeakKeyDictionary[nn.Module, VaeRunner]()

    def call(self, half: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        vae = self._vae()
        if vae is None or not args or not isinstance(args[0], Tensor):
            return forward(*args, **kwargs)
        if vae not in self._speedups:
            decodes = half is vae.decoder
            self._speedups[vae] = VaeRunner(engine(), half, partial(_read, half), decodes=decodes)
        speedup, device = self._speedups[vae], args[0].device
        name, host = f"{type(vae).__name__}'s {type(half).__name__}", DiffusersHost(device)
        report, reason = reports.report_for(engine(), half, name, "image", device), BUSY
        with engine().turn(device).taken(host.code.packages) as is_ours:
            try:
                if is_ours:
                    result = speedup.call(speedup.begin(host, self._options), forward, args, kwargs)
                    reports.note_fast(report, *speedup.latest)
                    return result
            except Unsupported as error:
                reason = str(error)
        reports.note_eager(engine(), report, reason)
        engine().status.count({"eager_calls": 1})
        return forward(*args, **kwargs)


def _read(part: Any) -> Network:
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
