"""The operations for causal video autoencoders, which frames pass through one at a time.

Each convolution keeps its latest frames in a ring, side by side along the channels. That makes it a
2D convolution, for which cuDNN has much faster kernels, and no frame is ever copied.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..host import Host
from ..kernels import Kernels
from .image_ops import ImageOps, from_maps
from .stages import Features, Norm, Shape, Stage, shapes
from .weights import Weights


@dataclass
class _Ring:
    frames: Tensor  # (1, rows, columns, slots, channels); zeros stand for those before the first
    count: int = 0


class VideoOps(ImageOps):
    """For one call on videos, one video at a time."""

    def __init__(self, kernels: Kernels, host: Host, weights: Weights) -> None:
        super().__init__(kernels, host, weights)
        self.first_frame = True
        self.unpaired: dict[object, Tensor] = {}  # frames that a stage will pair with the next
        self._rings: dict[object, _Ring] = {}
        self._only_frame = True

    @staticmethod
    def peak_elements(stages: Sequence[Stage], given: Shape) -> int:
        *inputs, out = shapes(stages, given)
        pairs = [(s, shape._replace(items=1)) for s, shape in zip(stages, inputs, strict=True)]
        most = max(stage.footprint(frame) + frame.size for stage, frame in pairs)
        if given.items == 1:
            return most
        return given.size + sum(stage.history(frame) for stage, frame in pairs) + most + out.size

    @staticmethod
    def largest_map(stages: Sequence[Stage], given: Shape) -> int:
        frames = 1 if given.items == 1 else 3  # in a ring
        return frames * ImageOps.largest_map(stages, given._replace(items=1))

    def run(self, stages: Sequence[Stage], x: Features) -> Features:
        self._only_frame, self.first_frame = len(x.tensor) == 1, True
        if self._only_frame:
            return super().run(stages, x)
        out = x.tensor.new_empty(shapes(stages, x.shape)[-1])
        targets = iter(out.split(1))
        try:
            for frame in x.tensor.split(1):
                for result in self._stream(stages, Features(frame, x.bias)):
                    torch.add(result.tensor, self._shift(result), out=next(targets))
                self.first_frame = False
        finally:
            self._rings, self.unpaired = {}, {}
        x.take()
        return Features(out)

    def _stream(self, stages: Sequence[Stage], x: Features) -> Iterator[Features]:
        """A stage may make no frame of one, or two."""
        for index, stage in enumerate(stages, 1):
            self._host.jobs.check_cancelled()
            x = stage.forward(self, x)
            if (count := len(x.tensor)) != 1:
                for number in range(count):
                    frame = Features(x.tensor[number : number + 1], x.bias)
                    yield from self._stream(stages[index:], frame)
                return
        yield x

    def normalise(
        self, norm: Norm, x: Features, *, silu: bool = False, in_place: bool = False
    ) -> Tensor:
        return self.kernels.rms_norm(
            x.tensor, *self.weights.of_norm(norm), self._shift(x), silu=silu
        )

    def convolve(
        self, layer: Any, x: Features, norm: Norm | None = None, *, keep: bool = False
    ) -> Features:
        """The frame sees those that were given to this layer before it."""
        if layer.kernel_size == (1, 1, 1) and norm is None:
            return self.project(layer, x)
        if self._only_frame:
            given = self.normalise(norm, x, silu=True) if norm else x.with_bias()
            weight, bias = self.weights.of_convolution(layer, _last_frame)
        else:
            ring = self._push(layer, x, norm)
            given = ring.frames.flatten(3)
            weight, bias = self.weights.of_convolution(layer, _side_by_side)
            # The weights turn, so that the frames need not.
            if turn := ring.count % layer.kernel_size[0]:
                weight = weight.movedim(1, 3).roll(turn * ring.frames.shape[4], 3).movedim(3, 1)
        if not keep:
            x.take()
        return from_maps(F.conv2d(given.movedim(3, 1), weight, padding=layer.padding[1:]), bias)

    def convolve_every_second(self, layer: Any, x: Features) -> Features:
        """The first frame stays as it is. Then each pair makes one frame."""
        if self._only_frame:
            return x
        if self.first_frame or self._rings[layer].count % 2:
            self._push(layer, x, None)
            return x if self.first_frame else Features(x.tensor[:0])
        return self.convolve(layer, x)

    def add(self, x: Features, skip: Features) -> Features:
        return Features(self.kernels.residual_add(*self._addends(x, skip)).view(x.tensor.shape))

    def _push(self, layer: Any, x: Features, norm: Norm | None) -> _Ring:
        *sizes, channels = x.tensor.shape
        slots = layer.kernel_size[0]
        if layer not in self._rings:
            self._rings[layer] = _Ring(x.tensor.new_zeros(*sizes, slots, _aligned(channels)))
        ring = self._rings[layer]
        slot = ring.frames[:, :, :, ring.count % slots, :channels]
        ring.count += 1
        if norm is None:
            torch.add(x.tensor, self._shift(x), out=slot)
        else:
            weights = self.weights.of_norm(norm)
            self.kernels.rms_norm(x.tensor, *weights, self._shift(x), silu=True, out=slot)
        return ring


def _last_frame(weight: Tensor) -> Tensor:
    """All of a causal convolution that acts on a first frame, which has only zeros before it."""
    return weight[:, :, -1]


def _aligned(channels: int) -> int:
    """cuDNN's fast kernels take channels in sixteens."""
    return -(-channels // 16) * 16


def _side_by_side(weight: Tensor) -> Tensor:
    """A 3D convolution as a 2D one, over its frames in a row along the channels."""
    padding = _aligned(weight.shape[1]) - weight.shape[1]
    weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, padding)) if padding else weight
    return weight.transpose(1, 2).flatten(1, 2)
