"""The operations for video autoencoders, which frames pass through a few at a time.

Each convolution keeps the frames that its next call will need. Frames that are large enough to come
singly stay in a ring, side by side along the channels. That makes it a 2D convolution, and no frame
is ever copied.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.errors import Unsupported
from ..host import Host
from ..kernels import Kernels
from .image_ops import ImageOps, from_maps
from .stages import Chunks, Features, Norm, Residual, Shape, Stage, shapes
from .weights import Weights


class Edges(NamedTuple):
    """How a network's 3D convolutions pad. By default with zeros, and not after the last frame."""

    mirrored: bool = False  # with the frame's own rows and columns
    repeated: bool = False  # with the first frame, and the last
    centred: bool = False  # by as many frames after the last as before the first


@dataclass
class _Ring:
    frames: Tensor  # (1, rows, columns, slots, channels); zeros stand for those before the first
    count: int = 0


class VideoOps(ImageOps):
    """For one call, on one video at a time or on a batch of stills."""

    def __init__(self, kernels: Kernels, host: Host, weights: Weights) -> None:
        super().__init__(kernels, host, weights)
        self.edges, self.still = Edges(), False
        self._is_last = self._singly = True  # of the chunk that a stage is working on
        self._kept: dict[Hashable, Any] = {}  # by layer, or by the id of a stage

    @staticmethod
    def peak_elements(stages: Sequence[Stage], given: Shape, chunk: int) -> int:
        *inputs, out = shapes(stages, given)
        most = kept = 0
        for stage, shape in zip(stages, inputs, strict=True):
            frame, count = shape._replace(items=1), _frames_at_once(stage, shape, chunk)
            most = max(most, min(count, shape.items) * (stage.footprint(frame) + frame.size))
            kept += stage.history(frame)
            if count > 1 and stage.scale * stage.time_scale != 1:  # its result waits to be taken
                kept += min(stage.shape(shape).size, chunk)
        return most if given.items == 1 else given.size + kept + most + out.size

    @staticmethod
    def largest_map(stages: Sequence[Stage], given: Shape) -> int:
        frames = 1 if given.items == 1 else 3  # those that a convolution reads
        return frames * ImageOps.largest_map(stages, given._replace(items=1))

    def run(self, stages: Sequence[Stage], x: Features) -> Features:
        if self.still:
            (result,) = self.results(stages, [x])
            return result
        out, start = x.tensor.new_empty(shapes(stages, x.shape)[-1]), 0
        for result in self.results(stages, [x]):
            frames = out[start : (start := start + len(result.tensor))]
            torch.add(result.tensor, self._shift(result), out=frames)
            result.take()
        return Features(out)

    def results(self, stages: Sequence[Stage], chunks: Iterable[Features]) -> Chunks:
        """For one video, as soon as each is made."""
        try:
            yield from self.stream(stages, iter(chunks))
        finally:
            self._kept = {}

    def stream(self, stages: Sequence[Stage], chunks: Chunks) -> Chunks:
        for stage in stages:
            chunks = stage.stream(self, chunks)
        return chunks

    def through(self, stage: Stage, chunks: Chunks) -> Chunks:
        """Calls the stage with as many frames as keep the device busy. It may give none back."""
        for x in chunks if self.still else self._regrouped(stage, chunks):
            self._host.jobs.check_cancelled()
            self._is_last = x.is_last
            self._singly = _frames_at_once(stage, x.shape, self.chunk) == 1
            out = stage.forward(self, x)
            out.is_last = x.is_last
            x.take()
            if self.still:
                self.weights.drop_packed()
            if len(out.tensor):
                yield out

    def _regrouped(self, stage: Stage, chunks: Chunks) -> Chunks:
        few: list[Features] = []
        for x in chunks:
            few.append(x)
            count = sum(len(it.tensor) for it in few)
            most = _frames_at_once(stage, x.shape, self.chunk)
            if 2 * count < most and not x.is_last:
                continue
            if len(few) > 1:
                joined = torch.cat([it.with_bias() for it in few])
                x = Features(joined, is_last=x.is_last)
                del joined
                for it in few:
                    it.take()
            few, parts = [], ceil(count / most)
            yield from x.split([(count + index) // parts for index in range(parts)])

    def convolve(
        self, layer: Any, x: Features, norm: Norm | None = None, *, keep: bool = False
    ) -> Features:
        """The frames see those that were given to this layer before them."""
        taps = layer.kernel_size[0]
        if layer.kernel_size == (1, 1, 1) and norm is None:
            return self.project(layer, x)
        if self.still:
            return self._convolve_stills(layer, x, norm, keep)
        if self._singly and self.edges == Edges() and layer.stride == (1, 1, 1):
            return self._convolve_in_ring(layer, x, norm, keep)
        ends = (taps // 2, taps // 2) if self.edges.centred else (taps - 1, 0)
        return self._convolve_frames(layer, x, norm, keep, *ends)

    def convolve_unpadded(self, layer: Any, x: Features) -> Features:
        """With no frames before the first."""
        return self._convolve_frames(layer, x, None, False, 0, 0)

    def downsample(self, layer: Any, x: Features) -> Features:
        return self.convolve(layer, x) if len(layer.stride) == 3 else super().downsample(layer, x)

    def add(self, x: Features, skip: Features) -> Features:
        return Features(self.kernels.residual_add(*self._addends(x, skip)).view(x.tensor.shape))

    def add_skip(self, stage: Residual, x: Features, skip: Features) -> Features:
        if stage.first_norm.groups is not None:
            return super().add(x, skip)
        if not self.edges.centred:
            return self.add(x, skip)
        self._kept.setdefault(id(stage), deque()).append(skip.with_bias())
        return self.add_in_step(stage, x, iter(()))

    def add_in_step(self, stage: Stage, x: Features, others: Chunks) -> Features:
        """Adds to each frame the next of some others, which come in chunks of their own."""
        waiting, rest = self._kept.setdefault(id(stage), deque()), x.tensor
        while len(rest):
            frames = waiting.popleft() if waiting else next(others).take()
            count = min(len(frames), len(rest))
            target, rest = rest[:count].flatten(1, 2), rest[count:]
            skip = frames[:count].flatten(1, 2)
            self.kernels.residual_add(target, skip, self._shift(x), out=target)
            if len(left := frames[count:]):
                waiting.appendleft(left.clone() if len(left) <= count else left)
        return Features(x.take(), is_last=x.is_last)

    def in_groups(self, stage: Stage, x: Features, size: int) -> Tensor:
        """(groups, frames, rows, columns, channels). The first frame is the end of a group."""
        frames = x.with_bias()
        if size == 1:
            return frames[:, None]
        if (before := self._kept.get(id(stage))) is None:
            first = frames if self.still else frames[:1]
            before = first if self.edges.repeated else torch.zeros_like(first)
            if self.still:
                return torch.stack([before] * (size - 1) + [frames], 1)
            before = before.expand(size - 1, -1, -1, -1)
        frames = torch.cat([before, frames]) if len(before) else frames
        groups = len(frames) // size
        self._kept[id(stage)] = frames[groups * size :].clone()
        return frames[: groups * size].unflatten(0, (groups, size))

    def _convolve_stills(self, layer: Any, x: Features, norm: Norm | None, keep: bool) -> Features:
        given = self._room_for(layer, x, len(x.tensor))
        self._write(layer, x, norm, keep, given)
        form = _all_frames if self.edges.repeated else _last_frame
        weight, bias = self.weights.of_convolution(layer, form)
        maps = F.conv2d(given.movedim(3, 1), weight, None, layer.stride[1:], self._zeros_for(layer))
        return from_maps(maps, bias)

    def _convolve_frames(
        self, layer: Any, x: Features, norm: Norm | None, keep: bool, before: int, after: int
    ) -> Features:
        """`before` and `after` are the frames of padding around the whole video."""
        count, taps, step = len(x.tensor), layer.kernel_size[0], layer.stride[0]
        nothing = Features(x.tensor.new_empty(0, *x.shape[1:3], layer.out_channels))
        if not count:
            return nothing
        kept = self._kept.pop(layer, None)
        start = before if kept is None else len(kept)
        frames = self._room_for(layer, x, start + count + after * self._is_last)
        self._write(layer, x, norm, keep, frames[start : start + count])
        if kept is None:
            kept = frames[start] if self.edges.repeated else 0
        frames[:start] = kept
        if len(frames) > start + count:
            frames[start + count :] = frames[start + count - 1] if self.edges.repeated else 0
        made = max((len(frames) - taps) // step + 1, 0)
        kept = self._kept[layer] = None if self._is_last else frames[made * step :].clone()
        if not made:
            return nothing
        weight, bias = self.weights.of_convolution(layer, _aligned_inputs, again=not self._is_last)
        padding = (0, *self._zeros_for(layer))
        maps = F.conv3d(frames[None].movedim(4, 1), weight, None, layer.stride, padding)
        return Features(maps[0].movedim(0, 3).contiguous(), bias)

    def _convolve_in_ring(self, layer: Any, x: Features, norm: Norm | None, keep: bool) -> Features:
        *sizes, channels = x.shape
        slots = layer.kernel_size[0]
        if layer not in self._kept:
            self._kept[layer] = _Ring(x.tensor.new_zeros(*sizes, slots, _aligned(channels)))
        ring = self._kept[layer]
        self._write(layer, x, norm, keep, ring.frames[:, :, :, ring.count % slots])
        ring.count += 1
        weight, bias = self.weights.of_convolution(layer, _side_by_side)
        # The weights turn, so that the frames need not.
        if turn := ring.count % slots:
            weight = weight.movedim(1, 3).roll(turn * ring.frames.shape[4], 3).movedim(3, 1)
        given = ring.frames.flatten(3).movedim(3, 1)
        return from_maps(F.conv2d(given, weight, padding=self._zeros_for(layer)), bias)

    def _zeros_for(self, layer: Any) -> tuple[int, ...]:
        return tuple(size // 2 * (not self.edges.mirrored) for size in layer.kernel_size[1:])

    def _border(self, layer: Any) -> tuple[int, int]:
        """The mirrored pixels before and after each row and column. A stride has none before."""
        is_padded = self.edges.mirrored and layer.kernel_size[1] > 1
        return (int(layer.stride[1] == 1), 1) if is_padded else (0, 0)

    def _room_for(self, layer: Any, x: Features, count: int) -> Tensor:
        """For that many frames of a convolution's input."""
        (_, rows, columns, channels), border = x.shape, sum(self._border(layer))
        if border and min(rows, columns) < 2:
            raise Unsupported("its input is too small")
        allocate = x.tensor.new_empty if channels == _aligned(channels) else x.tensor.new_zeros
        return allocate(count, rows + border, columns + border, _aligned(channels))

    def _write(self, layer: Any, x: Features, norm: Norm | None, keep: bool, out: Tensor) -> None:
        (_, rows, columns, channels), (before, after) = x.shape, self._border(layer)
        out = out[..., :channels]
        if norm is not None:
            self.normalise(norm, x, silu=True, out=out, mirrored=bool(before))
        else:
            inside = out[:, before : before + rows, before : before + columns]
            if x.bias is None:
                inside.copy_(x.tensor)
            else:
                torch.add(x.tensor, x.bias, out=inside)
            for lines in (out, out.transpose(1, 2)) if after else ():
                lines[:, -1] = lines[:, -3]
                if before:
                    lines[:, 0] = lines[:, 2]
        if not keep:
            x.take()


def _frames_at_once(stage: Stage, given: Shape, chunk: int) -> int:
    frame = given._replace(items=1)
    return max(chunk // max(frame.size, int(stage.shape(frame).size * stage.time_scale)), 1)


def _aligned(channels: int) -> int:
    """cuDNN's fast kernels take channels in sixteens."""
    return -(-channels // 16) * 16


def _aligned_inputs(weight: Tensor) -> Tensor:
    padding = _aligned(weight.shape[1]) - weight.shape[1]
    return F.pad(weight, (*[0, 0] * (weight.ndim - 2), 0, padding)) if padding else weight


def _last_frame(weight: Tensor) -> Tensor:
    """All of a causal convolution that acts on a first frame, which has only zeros before it."""
    return _aligned_inputs(weight[:, :, -1])


def _all_frames(weight: Tensor) -> Tensor:
    """A convolution over copies of one frame."""
    return _aligned_inputs(weight.sum(2))


def _side_by_side(weight: Tensor) -> Tensor:
    """A 3D convolution as a 2D one, over its frames in a row along the channels."""
    return _aligned_inputs(weight).transpose(1, 2).flatten(1, 2)
