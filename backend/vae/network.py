"""An encoder or a decoder as a row of stages, and how it runs within a given amount of memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..base.errors import OutOfRoom
from ..torchutil.padding import Seamless, seamless
from .image_ops import ImageOps
from .stages import Features, Shape, Stage
from .strips import SLOW_MAP, Strips
from .video_ops import VideoOps

_GROUP_ELEMENTS = 2**29  # images share launches up to here; one of 1024x1024 keeps any GPU busy


def _same(x: Tensor) -> Tensor:
    return x


class Outcome(NamedTuple):
    result: Tensor
    strips: int  # the most that a map was cut into; 0 if all ran whole


@dataclass(frozen=True)
class Network:
    """Stands in for a `method` that takes (samples, channels, [frames,] rows, columns)."""

    part: nn.Module
    method: str
    stages: tuple[Stage, ...]
    channels: int  # of that input
    factor: int  # pixels for each latent pixel, along a side
    video: bool = False
    #: What the method does before and after the stages, without weights.
    enter: Callable[[Tensor], Tensor] = _same
    leave: Callable[[Tensor], Tensor] = _same
    _known_sizes: dict[tuple[int, ...], tuple[int, int]] = field(default_factory=dict)

    @cached_property
    def _seamless(self) -> dict[nn.Module, Seamless]:
        return {layer: way for layer in self.part.modules() if (way := seamless(layer))}

    @cached_property
    def wraps(self) -> bool:
        """Whether its convolutions pad with other rows of the image, which a strip would lack."""
        others = (layer for layer in self.part.modules() if layer not in self._seamless)
        modes = {getattr(layer, "padding_mode", "zeros") for layer in others}
        return bool(modes - {"zeros"}) or any(way.rows for way in self._seamless.values())

    @property
    def operations(self) -> type[ImageOps]:
        return VideoOps if self.video else ImageOps

    def peak_elements(self, shape: Sequence[int]) -> int:
        """The most that one sample of such an input has in memory at once, without strips."""
        return self._sizes(shape)[0]

    def _sizes(self, shape: Sequence[int]) -> tuple[int, int]:
        """`peak_elements`, and those of the largest map."""
        if (key := (1, *shape[1:])) not in self._known_sizes:
            _, channels, *sizes = self.enter(torch.empty(key, device="meta")).shape
            frames, rows, columns = sizes if self.video else (1, *sizes)
            given, ops = (self.stages, Shape(frames, rows, columns, channels)), self.operations
            self._known_sizes[key] = ops.peak_elements(*given), ops.largest_map(*given)
        return self._known_sizes[key]

    def run(self, ops: ImageOps, x: Tensor, room: int) -> Outcome:
        """`room` is in elements. `x` is left as it is."""
        (one, largest), strips = self._sizes(x.shape), Strips(ops, room)
        if one > room and self.wraps:
            raise OutOfRoom("the image does not fit, and seamless tiling rules out strips")
        way = ops if self.wraps or (one <= room and largest < SLOW_MAP) else strips
        ops.seamless, ops.score_bytes = self._seamless, room * x.element_size() / 4
        group = 1 if self.video or way is strips else max(min(room, _GROUP_ELEMENTS) // one, 1)
        results = []
        for samples in self.enter(x).split(group):
            given = samples[0].movedim(0, 3) if self.video else samples.movedim(1, 3)
            features = Features(given.clone(memory_format=torch.contiguous_format))
            out = way.run(self.stages, features).with_bias()
            results.append(out.movedim(3, 0)[None] if self.video else out.movedim(3, 1))
        whole = results[0] if len(results) == 1 else torch.cat(results)
        return Outcome(self.leave(whole), strips.count)
