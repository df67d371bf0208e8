"""The kinds of stage that autoencoders are made of. They refer to layers, and hold no weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from .image_ops import ImageOps
    from .video_ops import VideoOps

_NOTHING = torch.empty(0, device="cpu")


class Shape(NamedTuple):
    items: int  # the images of a batch, or the frames of one video
    rows: int
    columns: int
    channels: int

    @property
    def size(self) -> int:
        return self.items * self.rows * self.columns * self.channels


@dataclass
class Features:
    """What passes from one stage to the next, which may overwrite it."""

    tensor: Tensor  # contiguous, of a `Shape`
    #: In fp32, and still to be added. Most stages take it in without a pass of its own.
    bias: Tensor | None = None
    moments: Tensor | None = None  # of `tensor`, if the sum that made it gathered them

    @property
    def shape(self) -> Shape:
        return Shape(*self.tensor.shape)

    def take(self) -> Tensor:
        """Lets go of the tensor, so that no caller keeps it in memory."""
        tensor, self.tensor = self.tensor, _NOTHING
        return tensor

    def with_bias(self) -> Tensor:
        if self.bias is not None:
            self.tensor += self.bias
            self.bias = self.moments = None
        return self.tensor


class Norm(NamedTuple):
    """With `groups`, GroupNorm. Without, an RMS norm of each pixel."""

    layer: nn.Module
    weights: tuple[str, ...] = ("weight", "bias")
    groups: int | None = None
    eps: float = 0.0


class Stage:
    """One layer, or a few that run together."""

    kept_frames = 0  # see `history`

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
        return self.kept_frames * frame.size

    def forward(self, ops: Any, x: Features) -> Features:
        """`ops` are `VideoOps` for the stages that only videos have."""
        raise NotImplementedError


def _reach(*layers: Any) -> int:
    return sum(layer.kernel_size[-2] // 2 for layer in layers)


@dataclass(frozen=True)
class Convolution(Stage):
    """With a `norm`, that and SiLU come first."""

    layer: Any
    norm: Norm | None = None
    kept_frames = 3

    @property
    def reach(self) -> int:
        return _reach(self.layer)

    def channels(self, given: int) -> int:
        return int(self.layer.out_channels)

    def forward(self, ops: "ImageOps", x: Features) -> Features:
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

    def forward(self, ops: "ImageOps", x: Features) -> Features:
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
    reach = None

    def footprint(self, given: Shape) -> int:
        return 6 * given.size  # the scores take what is left

    def forward(self, ops: "ImageOps", x: Features) -> Features:
        h = ops.attend(self.projections, ops.normalise(self.norm, x))
        return ops.add(ops.project(self.out, Features(h)), x)


@dataclass(frozen=True)
class Upsample(Stage):
    """Doubles each pixel both ways, and then convolves."""

    layer: Any
    scale = Fraction(2)
    reach = 1

    def channels(self, given: int) -> int:
        return int(self.layer.out_channels)

    def forward(self, ops: "ImageOps", x: Features) -> Features:
        return ops.upsample(self.layer, x)


@dataclass(frozen=True)
class Downsample(Stage):
    """Adds a row and a column of zeros at the far edges, and convolves with a stride of 2."""

    layer: Any
    scale = Fraction(1, 2)
    reach = 1

    def forward(self, ops: "ImageOps", x: Features) -> Features:
        return ops.downsample(self.layer, x)


@dataclass(frozen=True)
class SpreadFrames(Stage):
    """Makes two frames of each but the first, from the two halves of a convolution's channels."""

    layer: Any
    time_scale = Fraction(2)
    kept_frames = 5

    def forward(self, ops: "VideoOps", x: Features) -> Features:
        if ops.first_frame:
            return x
        halves = ops.convolve(self.layer, x).with_bias().unflatten(3, (2, -1))
        return Features(halves.movedim(3, 1).flatten(0, 1).contiguous())


@dataclass(frozen=True)
class MergeFrames(Stage):
    """Makes one frame of each pair after the first frame, by a convolution with a stride of 2."""

    layer: Any
    time_scale = Fraction(1, 2)
    kept_frames = 3

    def forward(self, ops: "VideoOps", x: Features) -> Features:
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
        inner = with_inputs(self.stages, given)
        most = max(3 * self.shape(given).size, *(stage.footprint(s) for stage, s in inner))
        return given.size + most

    def history(self, frame: Shape) -> int:
        kept = sum(stage.history(shape) for stage, shape in with_inputs(self.stages, frame))
        return kept + frame.size + 3 * self.shape(frame).size  # a pair of frames comes or goes

    def forward(self, ops: "VideoOps", x: Features) -> Features:
        given = x.with_bias()  # no stage of a video overwrites features that have their bias
        for stage in self.stages:
            x = stage.forward(ops, x)
        if not len(x.tensor):
            ops.unpaired[self.bypass] = given
            return x
        if self.bypass in ops.unpaired:
            given = torch.cat([ops.unpaired.pop(self.bypass), given])
        around = self.bypass(given[None].movedim(4, 1), ops.first_frame)[0].movedim(0, 3)
        return ops.add(x, Features(around.contiguous()))


def shapes(stages: Sequence[Stage], given: Shape) -> list[Shape]:
    """Of each stage's input, and of the last one's output."""
    found = [given]
    for stage in stages:
        found.append(stage.shape(found[-1]))
    return found


def with_inputs(stages: Sequence[Stage], given: Shape) -> list[tuple[Stage, Shape]]:
    return list(zip(stages, shapes(stages, given), strict=False))


def total_scale(stages: Sequence[Stage]) -> Fraction:
    return Fraction(prod(stage.scale for stage in stages))


def margin(stages: Sequence[Stage]) -> int:
    """The input rows that a strip needs beyond its own, for stages of a limited reach."""
    rows = 0
    for stage in reversed(stages):
        rows = ceil(rows / stage.scale) + (stage.reach or 0)
    return rows
