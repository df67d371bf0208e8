"""The stages that only video autoencoders have: they change the count of frames, or fold pixels."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, tee
from math import prod
from typing import TYPE_CHECKING, Any

import torch

from .stages import (
    Chunks,
    Features,
    Shape,
    Stage,
    margin,
    shapes,
    total_scale,
    total_time_scale,
    with_inputs,
)

if TYPE_CHECKING:
    from .video_ops import VideoOps


@dataclass(frozen=True)
class SpreadFrames(Stage):
    """Makes two frames of each but the first, from the two halves of a convolution's channels."""

    layer: Any
    time_scale = Fraction(2)
    kept_frames = 5

    def forward(self, ops: "VideoOps", x: Features) -> Features:
        halves = ops.convolve(self.layer, x).with_bias().unflatten(3, (2, -1))
        return Features(halves.movedim(3, 1).flatten(0, 1).contiguous())

    def stream(self, ops: "VideoOps", chunks: Chunks) -> Chunks:
        if ops.still:
            yield from chunks
            return
        x = next(chunks)
        first, *rest = x.split([1, len(x.tensor) - 1])
        yield first
        yield from super().stream(ops, chain(rest, chunks))


@dataclass(frozen=True)
class MergeFrames(Stage):
    """Makes one frame of each pair after the first frame, by a convolution with a stride of 2."""

    layer: Any
    time_scale = Fraction(1, 2)
    kept_frames = 3

    def forward(self, ops: "VideoOps", x: Features) -> Features:
        return ops.convolve_unpadded(self.layer, x)

    def stream(self, ops: "VideoOps", chunks: Chunks) -> Chunks:
        if ops.still:
            yield from chunks
            return
        x = next(chunks)
        yield Features(x.with_bias()[:1].clone(), is_last=False)
        yield from super().stream(ops, chain([x], chunks))


@dataclass(frozen=True)
class Unfold(Stage):
    """Spreads each pixel's channels over a block of pixels. The first frame makes only one."""

    block: tuple[int, ...]  # frames, rows and columns
    shared: int = 1  # this many neighbours in a block get the same value
    copies: int = 1  # the result has its channels this many times in a row

    @property
    def scale(self) -> Fraction:
        return Fraction(self.block[1])

    @property
    def time_scale(self) -> Fraction:
        return Fraction(self.block[0])

    def channels(self, given: int) -> int:
        return given * self.shared * self.copies // prod(self.block)

    def footprint(self, given: Shape) -> int:
        return given.size + self.block[0] * self.shape(given).size

    def forward(self, ops: "VideoOps", x: Features) -> Features:
        items, rows, columns, channels = x.shape
        frames, tall, wide = self.block
        apart = len(self.block) - trailing(self.block, self.shared)
        sizes = (1, -1, *self.block[:apart], *[1] * (len(self.block) - apart))
        parts = [t.unflatten(-1, sizes) for t in (x.take(), x.bias) if t is not None]
        if ops.still:
            frames, parts = 1, [part[..., -1:, :, :] for part in parts]
        out = parts[0].new_empty(
            items * frames, rows * tall, columns * wide, self.channels(channels)
        )
        blocks = out.view(items, frames, rows, tall, columns, wide, self.copies, -1)
        blocks = blocks.permute(0, 2, 4, 6, 7, 1, 3, 5)
        if len(parts) == 1:
            blocks.copy_(parts[0])
        else:
            torch.add(parts[0].expand_as(blocks), parts[1].to(out.dtype), out=blocks)
        return Features(out)

    def stream(self, ops: "VideoOps", chunks: Chunks) -> Chunks:
        dropped = 0 if ops.still else self.block[0] - 1
        for x in super().stream(ops, chunks):
            x.tensor, dropped = x.tensor[dropped:], 0
            yield x


@dataclass(frozen=True)
class Fold(Stage):
    """Gathers each block of pixels into the channels of one. The first frame is padded to one."""

    block: tuple[int, ...]  # frames, rows and columns
    averaged: int = 1  # this many neighbours in a block make one value
    kept_frames = 1

    @property
    def scale(self) -> Fraction:
        return Fraction(1, self.block[1])

    @property
    def time_scale(self) -> Fraction:
        return Fraction(1, self.block[0])

    def channels(self, given: int) -> int:
        return given * prod(self.block) // self.averaged

    def forward(self, ops: "VideoOps", x: Features) -> Features:
        frames, tall, wide = self.block
        blocks = ops.in_groups(self, x, frames).unflatten(3, (-1, wide)).unflatten(2, (-1, tall))
        blocks = blocks.permute(0, 2, 4, 6, 1, 3, 5)
        if count := trailing(self.block, self.averaged):
            blocks = blocks.mean(tuple(range(-count, 0)))
        return Features(blocks.flatten(3).contiguous())


@dataclass(frozen=True)
class Bypassed(Stage):
    """Stages whose input is also resampled, without weights, and added to their result."""

    stages: tuple[Stage, ...]
    bypass: Fold | Unfold

    @property
    def scale(self) -> Fraction:
        return total_scale(self.stages)

    @property
    def reach(self) -> int:
        return margin(self.stages)

    @property
    def time_scale(self) -> Fraction:
        return total_time_scale(self.stages)

    def channels(self, given: int) -> int:
        return shapes(self.stages, Shape(1, 2, 2, given))[-1].channels

    def footprint(self, given: Shape) -> int:
        inner = with_inputs(self.stages, given)
        most = max(2 * self.shape(given).size, *(stage.footprint(s) for stage, s in inner))
        return given.size + most

    def history(self, frame: Shape) -> int:
        kept = sum(stage.history(shape) for stage, shape in with_inputs(self.stages, frame))
        return kept + frame.size + 3 * self.shape(frame).size  # a pair of frames comes or goes

    def stream(self, ops: "VideoOps", chunks: Chunks) -> Chunks:
        # No stage of a video overwrites features that have their bias, unless it made them.
        ours, others = tee((x, Features(x.with_bias(), is_last=x.is_last)) for x in chunks)
        around = self.bypass.stream(ops, (copy for _, copy in others))
        for x in ops.stream(self.stages, (x for x, _ in ours)):
            yield ops.add_in_step(self, x, around)


def trailing(block: tuple[int, ...], pixels: int) -> int:
    """How many of a block's last dimensions span that many pixels. `ValueError` if none do."""
    return [prod(block[start:]) for start in range(len(block), -1, -1)].index(pixels)
