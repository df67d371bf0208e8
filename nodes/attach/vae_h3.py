"""The autoencoder of MiniMax H3: its encoder as a row of stages.

Its decoder is a transformer. The model cuts its own tiles, since it was trained on their size.
"""

from collections.abc import Iterator
from typing import Any

import comfy.ldm.minimax.vae as h3
from torch import Tensor

from warmstart.vae import describe, stages
from warmstart.vae.describe import exactly, require
from warmstart.vae.network import Network
from warmstart.vae.stages import Norm, Stage, total_scale
from warmstart.vae.video_ops import Edges

_FOR_A_WHOLE_TILE = 8  # in the usual chunks, one takes longer to launch than to compute


def read_encoder(model: Any) -> Network:
    part = exactly(model.encoder, h3.EncoderFCN3D)
    row = (
        stages.Convolution(_conv(part.conv_in)),
        *(stage for level in part.down for stage in _level(level)),
        stages.Convolution(_conv(part.conv_out), _norm(part.norm_out)),
    )
    return Network(
        part, "forward", row, part.conv_in.in_channels, int(1 / total_scale(row)), video=True,
        leave=Tensor.contiguous, edges=Edges(mirrored=True), divisible=False,
        chunk_factor=_FOR_A_WHOLE_TILE,
    )  # fmt: skip


def _level(level: Any) -> Iterator[Stage]:
    for block in level.block:
        same = exactly(block, h3.ResnetBlock3D).in_channels == block.out_channels
        yield stages.Residual(
            _norm(block.norm1), _conv(block.conv1), _norm(block.norm2), _conv(block.conv2),
            None if same else _conv(block.nin_shortcut, 1),
        )  # fmt: skip
    if hasattr(level, "downsample"):
        yield stages.Downsample(_conv(exactly(level.downsample, h3.Downsample3D).conv, stride=2))


def _conv(layer: Any, side: int = 3, stride: int = 1) -> Any:
    padding = side // 2, *[side // 2 * (stride == 1)] * 2
    require(exactly(layer, h3.CausalConv3d).causal_padding == padding, layer)
    require(layer.kernel_size[0] == side and layer.stride[0] <= stride, layer)
    return describe.convolution(layer, side, stride, pads=False)


def _norm(layer: Any) -> Norm:
    return describe.group_norm(exactly(layer, h3.TemporalIsolatedGroupNorm))
