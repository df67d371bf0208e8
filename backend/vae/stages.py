"""The kinds of stage that autoencoders are made of. They refer to layers, and hold no weights."""

from collections.abc import Iterator, Sequence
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
    is_last: bool = True  # no more frames of the video follow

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

    def split(self, sizes: Sequence[int]) -> list["Features"]:
        """Into chunks of frames, of which none is empty. It lets go of the tensor."""
        sizes = [size for size in sizes if size]
        moments = [None] * len(sizes) if self.moments is None else self.moments.split(sizes)
        parts = zip(self.take().split(sizes), moments, strict=True)
        chunks = [Features(frames, self.bias, own, is_last=False) for frames, own in parts]
        chunks[-1].is_last = self.is_last
        return chunks


Chunks = Iterator[Features]  # a video's frames, in their order


class Norm(NamedTuple):
    """With `groups`, GroupNorm. Without, an RMS norm of each pixel, which may have no weight."""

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

    def stream(self, ops: "VideoOps", chunks: Chunks) -> Chunks:
        return ops.through(self, chunks)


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
        return ops.add_skip(self, h, skip)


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
    """Pads the far edges by a row and a column, and convolves with a stride of 2."""

    layer: Any
    scale = Fraction(1, 2)
    reach = 1

    @property
    def time_scale(self) -> Fraction:
        return Fraction(1, self.layer.stride[0] if len(self.layer.stride) == 3 else 1)

    def history(self, frame: Shape) -> int:
        return 3 * frame.size * (len(self.layer.stride) == 3)

    def forward(self, ops: "ImageOps", x: Features) -> Features:
        return ops.downsample(self.layer, x)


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


def total_time_scale(stages: Sequence[Stage]) -> Fraction:
    return Fraction(prod(stage.time_scale for stage in stages))


def margin(stages: Sequence[Stage]) -> int:
    """The input rows that a strip needs beyond its own, for stages of a limited reach."""
    rows = 0
    for stage in reversed(stages):
        rows = ceil(rows / stage.scale) + (stage.reach or 0)
    return rows
