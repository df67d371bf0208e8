"""The kinds of stage that autoencoders are made of. They refer to layers, and hold no weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .features import Features, Norm, Shape

if TYPE_CHECKING:
    from .operations import Operations
    from .video import VideoOperations


class Stage:
    @property
    def scale(self) -> Fraction:
        """Output rows for each input row."""
        return Fraction(1)

    @property
    def reach(self) -> int | None:
        """How many rows away an input can change an output. None if any distance."""
        return 0

    @property
    def time_scale(self) -> Fraction:
        """Output frames for each input frame after the first."""
        return Fraction(1)

    def channels(self, given: int) -> int:
        return given

    def shape(self, given: Shape) -> Shape:
        return Shape(
            1 + int((given.items - 1) * self.time_scale),
            int(given.rows * self.scale),
            int(given.columns * self.scale),
            self.channels(given.channels),
        )

    def footprint(self, given: Shape) -> int:
        """The most elements that are in memory at once, the input included."""
        return given.size + self.shape(given).size

    def history(self, frame: Shape) -> int:
        """The elements that it keeps of a video's frames, for those that follow."""
        return 0

    def forward(self, ops: Any, x: Features) -> Features:
        """`ops` are `VideoOperations` for the stages that only videos have."""
        raise NotImplementedError


def _reach(*layers: Any) -> int:
    return sum(layer.kernel_size[-2] // 2 for layer in layers)


@dataclass(frozen=True)
class Convolution(Stage):
    """With a `norm`, that and SiLU come first."""

    layer: Any
    norm: Norm | None = None

    @property
    def reach(self) -> int:
        return _reach(self.layer)

    def channels(self, given: int) -> int:
        return int(self.layer.out_channels)

    def history(self, frame: Shape) -> int:
        return 3 * frame.size

    def forward(self, ops: "Operations", x: Features) -> Features:
        return ops.convolve(self.layer, x, self.norm)


@dataclass(frozen=True)
class Residual(Stage):
    first_norm: Norm
    first: Any
    second_norm: Norm
    second: Any
    shortcut: Any = None  # a pointwise convolution

    @property
    def reach(self) -> int:
        return _reach(self.first, self.second)

    def channels(self, given: int) -> int:
        return int(self.second.out_channels)

    def footprint(self, given: Shape) -> int:
        out = self.shape(given).size
        return max(given.size, out) + 2 * out

    def history(self, frame: Shape) -> int:
        return 3 * (frame.size + self.shape(frame).size)

    def forward(self, ops: "Operations", x: Features) -> Features:
        # The shortcut goes first, so that the norm can overwrite the wider input.
        skip = x if self.shortcut is None else ops.project(self.shortcut, x)
        h = ops.convolve(self.first, x, self.first_norm, keep=skip is x)
        h = ops.convolve(self.second, h, self.second_norm)
        return ops.add(h, skip)


@dataclass(frozen=True)
class Attention(Stage):
    """One head over all pixels of an image or frame."""

    norm: Norm
    projections: tuple[Any, ...]  # for queries, keys and values, or one for all three
    out: Any

    @property
    def reach(self) -> None:
        return None

    def footprint(self, given: Shape) -> int:
        return 6 * given.size  # the scores take what is left

    def forward(self, ops: "Operations", x: Features) -> Features:
        h = ops.attend(self.projections, ops.normalise(self.norm, x))
        return ops.add(ops.project(self.out, Features(h)), x)


@dataclass(frozen=True)
class Upsample(Stage):
    """Doubles each pixel both ways, and then convolves."""

    layer: Any

    @property
    def scale(self) -> Fraction:
        return Fraction(2)

    @property
    def reach(self) -> int:
        return 1

    def channels(self, given: int) -> int:
        return int(self.layer.out_channels)

    def forward(self, ops: "Operations", x: Features) -> Features:
        return ops.upsample(self.layer, x)


@dataclass(frozen=True)
class Downsample(Stage):
    """Adds a row and a column of zeros at the far edges, and convolves with a stride of 2."""

    layer: Any

    @property
    def scale(self) -> Fraction:
        return Fraction(1, 2)

    @property
    def reach(self) -> int:
        return 1

    def forward(self, ops: "Operations", x: Features) -> Features:
        return ops.downsample(self.layer, x)


@dataclass(frozen=True)
class SpreadFrames(Stage):
    """Makes two frames of each but the first, from the two halves of a convolution's channels."""

    layer: Any

    @property
    def time_scale(self) -> Fraction:
        return Fraction(2)

    def history(self, frame: Shape) -> int:
        return 5 * frame.size

    def forward(self, ops: "VideoOperations", x: Features) -> Features:
        if ops.first_frame:
            return x
        halves = ops.convolve(self.layer, x).settled().unflatten(3, (2, -1))
        return Features(halves.movedim(3, 1).flatten(0, 1).contiguous())


@dataclass(frozen=True)
class MergeFrames(Stage):
    """Makes one frame of each pair after the first frame, by a convolution with a stride of 2."""

    layer: Any

    @property
    def time_scale(self) -> Fraction:
        return Fraction(1, 2)

    def history(self, frame: Shape) -> int:
        return 3 * frame.size

    def forward(self, ops: "VideoOperations", x: Features) -> Features:
        return ops.convolve_every_second(self.layer, x)


@dataclass(frozen=True)
class Bypassed(Stage):
    """Stages whose input is also resampled, without weights, and added to their result."""

    stages: tuple[Stage, ...]
    #: Given (1, channels, frames, rows, columns), and whether that is the first frame.
    bypass: Callable[[Tensor, bool], Tensor]

    @property
    def scale(self) -> Fraction:
        return total_scale(self.stages)

    @property
    def reach(self) -> int:
        return margin(self.stages)

    @property
    def time_scale(self) -> Fraction:
        return Fraction(prod(stage.time_scale for stage in self.stages))

    def channels(self, given: int) -> int:
        return shapes(self.stages, Shape(1, 2, 2, given))[-1].channels

    def footprint(self, given: Shape) -> int:
        inner = zip(self.stages, shapes(self.stages, given), strict=False)
        most = max(3 * self.shape(given).size, *(stage.footprint(s) for stage, s in inner))
        return given.size + most

    def history(self, frame: Shape) -> int:
        inner = zip(self.stages, shapes(self.stages, frame), strict=False)
        kept = sum(stage.history(shape) for stage, shape in inner)
        return kept + frame.size + 3 * self.shape(frame).size  # a pair of frames comes or goes

    def forward(self, ops: "VideoOperations", x: Features) -> Features:
        given = x.settled()  # no stage of a video overwrites what is settled
        for stage in self.stages:
            x = stage.forward(ops, x)
        if not len(x.tensor):
            ops.waiting[self.bypass] = given
            return x
        if self.bypass in ops.waiting:
            given = torch.cat([ops.waiting.pop(self.bypass), given])
        around = self.bypass(given[None].movedim(4, 1), ops.first_frame)[0].movedim(0, 3)
        return ops.add(x, Features(around.contiguous()))


def shapes(stages: Sequence[Stage], given: Shape) -> list[Shape]:
    """Of each stage's input, and of the last one's output."""
    found = [given]
    for stage in stages:
        found.append(stage.shape(found[-1]))
    return found


def total_scale(stages: Sequence[Stage]) -> Fraction:
    return Fraction(prod(stage.scale for stage in stages))


def margin(stages: Sequence[Stage]) -> int:
    """The input rows that a strip needs beyond its own, for stages of a limited reach."""
    rows = 0
    for stage in reversed(stages):
        rows = ceil(rows / stage.scale) + (stage.reach or 0)
    return rows
