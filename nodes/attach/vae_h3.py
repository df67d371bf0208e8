"""The autoencoder of MiniMax H3: its encoder as a row of stages, and its small tiles in batches.

Its decoder is a transformer. The tiles are part of the model, which was trained on their size.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice, product
from typing import Any

import comfy.ldm.minimax.vae as h3
import torch
from torch import Tensor

from warmstart.base.errors import OutOfRoom, recovering_from_memory
from warmstart.base.override import Override
from warmstart.vae import describe, stages
from warmstart.vae.describe import exactly, require
from warmstart.vae.network import Network
from warmstart.vae.stages import Norm, Stage, total_scale
from warmstart.vae.video_ops import Edges

#: Tiles at a time, of a still and of a clip. They fit in the memory that ComfyUI sets aside.
_DECODED, _ENCODED = (4, 2), (4, 1)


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


def tiles_in_batches(model: Any, decodes: bool) -> AbstractContextManager[None]:
    """A single tile takes less time on the GPU than Python needs to launch it."""
    loop, tile = (
        ("tiled_decode", "_decode_pixels") if decodes else ("tiled_encode", "_encode_moments")
    )
    names = loop, tile, "split_tiles", "vae_ratio"
    if type(model) is not h3.MiniMaxH3VideoVAE or not all(hasattr(model, n) for n in names):
        return nullcontext()
    return Override(model, loop, partial(_loop, model, tile, decodes))


def _loop(
    model: Any, method: str, decodes: bool, loop: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    x, ratio = args[0], model.vae_ratio if decodes else 1
    spans = (zip(*model.split_tiles(size * ratio)[:2], strict=True) for size in x.shape[-2:])
    cuts = ([slice(at // ratio, (at + size) // ratio) for at, size in axis] for axis in spans)
    tiles = [x[..., rows, columns] for rows, columns in product(*cuts)]
    count = (_DECODED if decodes else _ENCODED)[x.shape[2] > 1] // len(x)
    with Override(model, method, _Ahead(tiles, count).call):
        return loop(*args, **kwargs)


class _Ahead:
    """Runs a tile together with those that the host should ask for next."""

    def __init__(self, tiles: list[Tensor], count: int) -> None:
        self._tiles, self._count = deque(tiles), count
        self._ready: deque[Tensor] = deque()

    def call(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_alone = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        if not (self._tiles and is_alone and _place(args[0]) == _place(self._tiles[0])):
            return run(*args, **kwargs)
        if not self._ready and self._count > 1:
            # A batch of one would need compiled code of its own.
            count = self._count + (len(self._tiles) == self._count + 1)
            batch = list(islice(self._tiles, count))
            try:
                with recovering_from_memory():
                    self._ready.extend(run(torch.cat(batch)).chunk(len(batch)))
            except OutOfRoom:
                self._count = 1
        self._tiles.popleft()
        return self._ready.popleft() if self._ready else run(*args)


def _place(view: Tensor) -> tuple[object, ...]:
    return view.data_ptr(), view.shape, view.stride(), view.dtype
