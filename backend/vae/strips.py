"""Runs stages on an image that does not fit, in strips, with the result that the whole would give.

A strip brings a margin of rows, which its convolutions spoil and which is cut off afterwards. Each
GroupNorm needs the whole image's moments, so the strips first run up to it, only to gather those.
A feature map is kept whole wherever it fits, and all passes after it start from there.
Whether an image runs in strips depends on free memory, and so do its last bits.
"""

from collections.abc import Iterator, Sequence
from math import ceil

import torch
from torch import Tensor

from ..kernels.reference import pooled
from .image_ops import ImageOps
from .stages import Features, Norm, Shape, Stage, margin, shapes, total_scale

_WHOLE_SHARE = 0.7  # of the room, for the two maps that a run of strips reads and writes
_STRIP_SHARE = 0.6  # of the rest; strips of several heights leave gaps in an allocator
#: Elements. From here cuDNN needs 64-bit indices, and a whole decode is very slow.
SLOW_MAP = 2**31
_FEWEST_ROWS = 8  # of a strip's own


class _MomentsPending(Exception):
    """A strip has reached a norm whose moments are still being gathered."""


class Strips:
    def __init__(self, ops: ImageOps, room: int) -> None:
        """`room` is in elements."""
        self.count = 0  # the most strips that any map was cut into
        self._ops, self._room = ops, room
        self._known: dict[Norm, Tensor] = {}
        self._gathered: dict[Norm, list[Tensor]] = {}
        self._own: dict[int, slice] = {}  # the current strip's own rows, by its height at a stage

    def run(self, stages: Sequence[Stage], x: Features) -> Features:
        """`x` is one image or one video."""
        self._known = {}
        while stages:
            if length := self._fitting_whole(stages, x.shape):
                x = self._ops.run(stages[:length], x)
            else:
                length = self._until_a_map_fits(stages, x.shape)
                x = self._in_strips(stages[:length], x)
            stages = stages[length:]
            self._ops.weights.drop_packed()
        return x

    def _peak(self, stages: Sequence[Stage], given: Shape) -> int:
        return self._ops.peak_elements(stages, given, self._ops.chunk)

    def _fitting_whole(self, stages: Sequence[Stage], given: Shape) -> int:
        """How many stages to run without strips. Attention has no other way."""
        outputs, length = shapes(stages, given)[1:], int(stages[0].reach is None)
        for end, out in enumerate(outputs, 1):
            too_large = self._ops.largest_map(stages[:end], given) >= SLOW_MAP
            if too_large or self._peak(stages[:end], given) > self._room:
                break
            # What is left must have room to go on from there.
            if end == len(stages) or out.size <= _WHOLE_SHARE * self._room / 2:
                length = end
        return length

    def _until_a_map_fits(self, stages: Sequence[Stage], given: Shape) -> int:
        spare = _WHOLE_SHARE * self._room - given.size
        for end, out in enumerate(shapes(stages, given)[1:-1], 1):
            if stages[end].reach is None or out.size <= min(spare, _WHOLE_SHARE * self._room / 2):
                return end
        return len(stages)

    def _in_strips(self, stages: Sequence[Stage], x: Features) -> Features:
        shape, scale = shapes(stages, x.shape)[-1], total_scale(stages)
        room = int((self._room - x.shape.size - shape.size) * _STRIP_SHARE)
        cuts = list(self._cuts(stages, x.shape, room))
        self.count = max(self.count, len(cuts))
        out, finished = x.tensor.new_empty(shape), None
        self._ops.whole_moments = self._whole_moments
        try:
            while finished is None:
                for first, last, above, below in cuts:
                    height = x.shape._replace(rows=below - above)
                    self._own = _own_rows(stages, height, first - above, last - above)
                    strip = x.tensor[:, above:below].clone(memory_format=torch.contiguous_format)
                    features = Features(strip, x.bias)
                    del strip
                    try:
                        finished = self._ops.run(stages, features)
                    except _MomentsPending:
                        features.take()
                        continue
                    start, stop, top = (int(row * scale) for row in (first, last, above))
                    out[:, start:stop] = finished.take()[:, start - top : stop - top]
                self._known |= {n: pooled(torch.cat(m, 1)) for n, m in self._gathered.items()}
                self._gathered = {}
        finally:
            self._ops.whole_moments = None
        x.take()
        return Features(out, finished.bias)

    def _cuts(
        self, stages: Sequence[Stage], given: Shape, room: int
    ) -> Iterator[tuple[int, int, int, int]]:
        """Each strip's own rows, and its rows with the margins."""
        unit = total_scale(stages).denominator  # a strip must start on a row that a stride hits
        extra = ceil(margin(stages) / unit) * unit
        share = min(
            room / self._peak(stages, given),
            SLOW_MAP / 2 / self._ops.largest_map(stages, given),
        )
        fitting = int(given.rows * share) - 2 * extra
        rows = max(fitting // unit, ceil(_FEWEST_ROWS / unit)) * unit
        # The last strip takes any rows that are too few for a stride.
        starts = range(0, max(given.rows - unit + 1, 1), rows)
        for first, last in zip(starts, [*starts[1:], given.rows], strict=True):
            yield first, last, max(first - extra, 0), min(last + extra, given.rows)

    def _whole_moments(self, norm: Norm, x: Features) -> Tensor:
        if norm in self._known:
            return self._known[norm]
        own = x.tensor[:, self._own[x.shape.rows]]
        moments = self._ops.kernels.gather_moments(own.flatten(1, 2))
        self._gathered.setdefault(norm, []).append(moments)
        raise _MomentsPending


def _own_rows(stages: Sequence[Stage], strip: Shape, first: int, last: int) -> dict[int, slice]:
    scales = [total_scale(stages[:end]) for end in range(len(stages))]
    pairs = zip(shapes(stages, strip), scales, strict=False)
    return {shape.rows: slice(int(first * scale), int(last * scale)) for shape, scale in pairs}
