"""Supplies the units of a model that does not fit, with each upload behind the work of others.

A unit's weights are divided: some stay in VRAM, and the rest have fixed places in one buffer of a
ring. So its `BoundWeights` serve step after step. What stays is pinned only while its unit runs,
so that activations push weights out just as they do without us. A unit that loses one is divided
again.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate

from torch import Tensor

from ..base.errors import Unsupported
from ..host import Host
from ..host.weights import Division, StreamedLayer
from ..weights.ring import ALIGNMENT, BUFFERS, Buffer, Ring, has_streams
from . import casting
from .blocks import BoundWeights, Unit
from .plan import Plan

_LOOKAHEAD = 2 * BUFFERS  # units; some of them may have nothing to upload
_STILL_TO_COME = 0.5  # of the host's estimate for a step, which is generous, once it has begun
_ATTEMPTS = 3  # making room for a buffer or for a merge can evict what was just divided


class _Part:
    """What is known of one unit."""

    def __init__(self, unit: Unit, buffer: Buffer) -> None:
        self.unit, self.buffer = unit, buffer
        self.next: _Part | None = None  # the one that followed it last time
        self.division: Division | None = None
        self.failures = 0  # in a row
        self.has_run = False
        self.places: list[tuple[StreamedLayer, Tensor]] = []
        #: Those for which the latest upload had no bytes, and then those that are yet to be kept.
        self.missing: list[tuple[StreamedLayer, Tensor]] = []
        self.made: list[tuple[StreamedLayer, Tensor]] = []
        self.bound: BoundWeights | None = None

    def forget_places(self) -> None:
        self.places, self.missing, self.made, self.bound = [], [], [], None
        if self.buffer.content is self:
            self.buffer.content = None


class Streamer:
    """Lasts for one run. It is right for any order of units, and fastest if that repeats."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._ring: Ring | None = None
        self._parts: dict[Unit, _Part] = {}
        self._last: _Part | None = None
        #: How many buffers there is room for, and how many units have been given one and have run.
        self._width, self._turns = BUFFERS, 0
        self._epoch: Hashable = None
        self._was_asked = True  # in the step before

    @property
    def bytes(self) -> int:
        """Of the weights that are uploaded in each step."""
        return sum(it.size for part in self._parts.values() for it, _ in part.places)

    def begin_step(self, plan: Plan, step_end: ExitStack, *, fits: bool) -> None:
        weights = self._host.weights
        epoch = None
        with suppress(Unsupported):
            epoch = plan.token, fits, weights.epoch()
        if epoch != self._epoch:
            self.close()
            self._epoch = epoch
        if (self._was_asked or self._turns) and not fits:
            blocks = (unit.structure.slots for unit in plan.units if unit.is_block)
            step_end.enter_context(weights.streamed_step(blocks))
        self._was_asked = fits  # then no unit has a reason to ask
        if self._ring is not None:
            self._ring.begin_step()

    def close(self) -> None:
        """Nothing is lent until a step begins again."""
        if self._ring is not None:
            self._ring.finish()
        for part in self._parts.values():  # they refer to each other, and VRAM must go at once
            part.forget_places()
            part.next = None
        self._ring, self._parts, self._last, self._epoch = None, {}, None, None
        self._width, self._turns = BUFFERS, 0

    @contextmanager
    def lend(self, unit: Unit) -> Iterator[BoundWeights | None]:
        """None if the unit must borrow its weights from the host."""
        self._was_asked = True
        if self._epoch is None or not has_streams(self._host.device):
            yield None
            return
        ring, part = self._arrive_at(unit)
        # A buffer is in use if this unit is called from inside another.
        if part.buffer.in_use or (division := self._pin(ring, part)) is None:
            yield None
            return
        with ExitStack() as stack:
            stack.callback(division.unpin)
            if division.streamed:
                if part.buffer.content is not part:
                    self._upload(ring, part)
                ring.acquire(part.buffer)
                stack.callback(ring.release, part.buffer)
            if part.missing:
                self._make_missing(part)
            yield part.bound or self._bind(part, division)
        if ring is self._ring:
            # Blocks that still wait for their code all share a buffer, since they never get here.
            self._turns, part.has_run = self._turns + (not part.has_run), True
            if part.made:  # not sooner: a block that has no code yet needs that RAM as it is
                self._keep(ring, part)
            self._prefetch(ring, part)

    def _arrive_at(self, unit: Unit) -> tuple[Ring, _Part]:
        if self._ring is None:
            self._ring = Ring(self._host.device)
            self._ring.begin_step()
        if (part := self._parts.get(unit)) is None:
            part = self._parts[unit] = _Part(unit, self._next_buffer(self._ring))
        if self._last is not None and self._last is not part:
            self._last.next = part
        self._last = part
        return self._ring, part

    def _next_buffer(self, ring: Ring) -> Buffer:
        """Where activations fill the card, an upload must rather wait for the unit before it."""
        number, size = self._turns % self._width, ring.buffers[0].bytes.nbytes
        if number and size and not ring.buffers[number].bytes.nbytes:
            memory = self._host.memory
            if memory.free() + memory.evictable() < size + _STILL_TO_COME * memory.step_bytes:
                self._width, number = number, 0
        return ring.buffers[number]

    def _pin(self, ring: Ring, part: _Part) -> Division | None:
        if part.division is not None and part.division.pin():
            return part.division
        part.division = None
        part.forget_places()
        if part.failures >= _ATTEMPTS:
            return None
        part.failures += 1
        for _ in range(_ATTEMPTS):
            ring.finish_uploads()
            part.buffer.downloaded.synchronize()  # the host may read what was kept
            if (division := self._host.weights.divide(part.unit.structure.slots)) is None:
                break
            if (size := _offsets(division.streamed)[-1]) > part.buffer.bytes.nbytes:
                for other in self._parts.values():
                    if other.buffer is part.buffer:
                        other.forget_places()
                ring.grow(part.buffer, size)
            if division.pin():
                part.division = division
                break
        return part.division

    def _upload(self, ring: Ring, part: _Part) -> None:
        assert part.division is not None
        buffer, layers = part.buffer, part.division.streamed
        part.places = part.places or [
            (layer, buffer.bytes[start : start + layer.size])
            for layer, start in zip(layers, _offsets(layers), strict=False)
        ]
        buffer.content, part.made = None, []
        with ring.uploading(buffer):
            part.missing = [(it, place) for it, place in part.places if not it.upload(place)]
        buffer.content = part

    def _make_missing(self, part: _Part) -> None:
        part.buffer.uploaded.synchronize()  # the host writes there on streams of its own
        part.buffer.content = None
        for layer, place in part.missing:
            layer.make(place)
        part.buffer.content, part.missing, part.made = part, [], part.missing

    def _keep(self, ring: Ring, part: _Part) -> None:
        made, part.made = part.made, []
        with ring.downloading(part.buffer):
            for layer, place in made:
                layer.keep(place)

    def _bind(self, part: _Part, division: Division) -> BoundWeights | None:
        if (weights := division.weights([place for _, place in part.places])) is None:
            part.division = None
            part.forget_places()
            return None
        part.bound, part.failures = casting.bind(self._host, part.unit.structure, weights), 0
        return part.bound

    def _prefetch(self, ring: Ring, part: _Part) -> None:
        """For the units that came next last time, also beyond the end of the step.

        This unit's buffer is left alone. An upload from unpinned RAM would stop Python until the
        unit is done, and the GPU would then have nothing queued.
        """
        taken = {part.buffer, *(buffer for buffer in ring.buffers if buffer.in_use)}
        for _ in range(_LOOKAHEAD):
            if part.next is None:
                return
            part = part.next
            if part.division is not None and part.division.streamed:
                if part.buffer in taken:
                    return
                taken.add(part.buffer)
                if part.buffer.content is not part:
                    self._upload(ring, part)


def _offsets(layers: Sequence[StreamedLayer]) -> list[int]:
    """Where each begins in a buffer, and where the last one ends."""
    return list(accumulate((it.size + -it.size % ALIGNMENT for it in layers), initial=0))
