"""An encoder or a decoder as a row of stages, and how it runs within a given amount of memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ..base.errors import OutOfRoom
from ..torchutil.padding import Seamless, seamless
from .image_ops import ImageOps
from .stages import Features, Shape, Stage, shapes, total_time_scale
from .strips import SLOW_MAP, Strips
from .video_ops import Edges, VideoOps

_GROUP_ELEMENTS = 2**29  # images share launches up to here; one of 1024x1024 keeps any GPU busy
#: Elements of a video that a stage takes at once: with room to spare, and without.
CHUNKS = 2**25, 2**22
_FETCHED = 2**23  # elements of a video's input at a time


def _same(x: Tensor) -> Tensor:
    return x


class Outcome(NamedTuple):
    result: Tensor  # empty if a port has taken it
    strips: int  # the most that a map was cut into; 0 if all ran whole


class Port(NamedTuple):
    """Lets a video come from RAM or go there a few frames at a time, and never be whole in VRAM."""

    #: Given a sample and some frames. The input itself then only shows a shape and a type.
    fetch: Callable[[int, slice], Tensor] | None = None
    #: Given a sample, a frame, and the results from there. After a failure some come again.
    deliver: Callable[[int, int, Tensor], None] | None = None


class _Sizes(NamedTuple):
    """In elements, for one sample."""

    peak: int
    ends: int  # of that, a video's input and output
    largest: int


@dataclass(frozen=True)
class Network:
    """Stands in for a `method` that takes (samples, channels, [frames,] rows, columns)."""

    part: nn.Module
    method: str
    stages: tuple[Stage, ...]
    channels: int  # of that input
    factor: int  # pixels for each latent pixel, along a side
    video: bool = False
    #: What the method does to each frame before and after the stages.
    enter: Callable[[Tensor], Tensor] = _same
    leave: Callable[[Tensor], Tensor] = _same
    edges: Edges = field(default_factory=Edges)
    divisible: bool = True  # into strips
    chunk_factor: int = 1  # for a chunk that is tried before the `CHUNKS`
    _known_sizes: dict[tuple[int, ...], _Sizes] = field(default_factory=dict)

    @cached_property
    def _seamless(self) -> dict[nn.Module, Seamless]:
        return {layer: way for layer in self.part.modules() if (way := seamless(layer))}

    @cached_property
    def wraps(self) -> bool:
        """Whether its convolutions pad with other rows of the image, which a strip would lack."""
        others = (layer for layer in self.part.modules() if layer not in self._seamless)
        modes = {getattr(layer, "padding_mode", "zeros") for layer in others}
        return "circular" in modes or any(way.rows for way in self._seamless.values())

    @cached_property
    def frame_group(self) -> int:
        """The frames of input that belong together, after the first."""
        return total_time_scale(self.stages).denominator

    @property
    def _chunk_sizes(self) -> tuple[int, ...]:
        return CHUNKS[0] * self.chunk_factor, *CHUNKS

    @property
    def operations(self) -> type[ImageOps]:
        return VideoOps if self.video else ImageOps

    def takes(self, shape: Sequence[int]) -> bool:
        """A video's network takes images too."""
        return len(shape) in (4, 4 + self.video) and shape[1] == self.channels

    def peak_elements(self, shape: Sequence[int]) -> int:
        """The most that one sample of such an input has in memory at once, without strips."""
        return self._sizes(shape, self._chunk_sizes[0]).peak

    def work(self, shape: Sequence[int]) -> int:
        """The elements of all the maps that one sample of such an input makes."""
        return sum(it.size for it in shapes(self.stages, self._entering(shape)))

    def frames(self, shape: Sequence[int]) -> int:
        """Of the input, without those that are too few for a latent frame."""
        return 1 if len(shape) == 4 else shape[2] - (shape[2] - 1) % self.frame_group

    def _entering(self, shape: Sequence[int]) -> Shape:
        sizes = (1, shape[1], *[1] * self.video, *shape[-2:])
        _, channels, *_, rows, columns = self.enter(torch.empty(sizes, device="meta")).shape
        return Shape(self.frames(shape), rows, columns, channels)

    def _sizes(self, shape: Sequence[int], chunk: int) -> _Sizes:
        if (key := (chunk, *shape[1:])) not in self._known_sizes:
            given, ops = self._entering(shape), self.operations
            ends = given.size + shapes(self.stages, given)[-1].size if given.items > 1 else 0
            peak = ops.peak_elements(self.stages, given, chunk)
            self._known_sizes[key] = _Sizes(peak, ends, ops.largest_map(self.stages, given))
        return self._known_sizes[key]

    def run(self, ops: ImageOps, x: Tensor, room: int, port: Port | None = None) -> Outcome:
        """`room` is in elements. `x` is left as it is."""
        for ops.chunk in self._chunk_sizes:
            one, ends, largest = self._sizes(x.shape, ops.chunk)
            if (one := one - ends * (port is not None)) <= room:
                break
        is_whole = self.wraps or not self.divisible
        if one > room and is_whole:
            why = "seamless tiling" if self.wraps else "its kind of norm"
            raise OutOfRoom(f"the image does not fit, and {why} rules out strips")
        strips = None if is_whole or (one <= room and largest < SLOW_MAP) else Strips(ops, room)
        ops.seamless, ops.score_bytes = self._seamless, room * x.element_size() / 4
        if isinstance(ops, VideoOps):
            ops.edges, ops.still = self.edges, self.frames(x.shape) == 1
        if self.frames(x.shape) > 1:
            result = self._videos(cast(VideoOps, ops), strips, x, port or Port())
        else:
            group = 1 if strips else max(min(room, _GROUP_ELEMENTS) // one, 1)
            result = self._images(strips or ops, x, group)
        return Outcome(result, strips.count if strips else 0)

    def _images(self, way: ImageOps | Strips, x: Tensor, group: int) -> Tensor:
        stills = x.unsqueeze(2) if x.ndim == 4 else x[:, :, :1]
        results = []
        for samples in (self.enter(stills)[:, :, 0] if self.video else self.enter(x)).split(group):
            features = Features(samples.movedim(1, 3).clone(memory_format=torch.contiguous_format))
            results.append(way.run(self.stages, features).with_bias().movedim(3, 1))
        whole = results[0] if len(results) == 1 else torch.cat(results)
        result = self.leave(whole.unsqueeze(2) if self.video else whole)
        return result.squeeze(2) if result.ndim > x.ndim else result

    def _videos(self, ops: VideoOps, strips: Strips | None, x: Tensor, port: Port) -> Tensor:
        out, results = x.new_empty(0), cast(Iterable[Features], ())
        for sample in range(len(x)):
            chunks, start = self._chunks(x, sample, port), 0
            if strips:
                whole = Features(torch.cat([chunk.take() for chunk in chunks]))
                results = [strips.run(self.stages, whole)]
            else:
                results = ops.results(self.stages, chunks)
            for result in results:
                frames = self.leave(result.with_bias().movedim(3, 0)[None])
                result.take()
                if port.deliver is not None:
                    port.deliver(sample, start, frames)
                else:
                    if not out.numel():
                        count = shapes(self.stages, self._entering(x.shape))[-1].items
                        out = frames.new_empty(len(x), frames.shape[1], count, *frames.shape[3:])
                    out[sample, :, start : start + frames.shape[2]] = frames[0]
                start += frames.shape[2]
                del frames
        return out

    def _chunks(self, x: Tensor, sample: int, port: Port) -> Iterator[Features]:
        count, step = self.frames(x.shape), max(_FETCHED // x[0, :, 0].numel(), 1)
        for start, stop in pairwise([*range(0, count, step), count]):
            span = slice(start, stop)
            frames = port.fetch(sample, span) if port.fetch else x[sample : sample + 1, :, span]
            yield Features(self.enter(frames)[0].movedim(0, 3).contiguous(), is_last=stop == count)
