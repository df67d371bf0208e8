"""Keeps the units of one run supplied with weights, and lets go of them when memory is short."""

from collections.abc import Container, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.errors import Unsupported, is_out_of_memory, recovering_from_memory, summary
from ..base.options import Options
from ..host import Host
from ..host.weights import Slot
from ..torchutil.arguments import densify
from ..torchutil.writes import can_watch, storage_start
from ..weights import narrowing
from ..weights.copies import WeightCopies, gains_from_repacking
from ..weights.formats import Weight, hollow, rebuilt, tensors_of
from . import casting
from .blocks import BoundWeights, Region, Unit
from .engine import Engine, ModelState
from .plan import Plan
from .rewritten import RewrittenBlock
from .streaming import Streamer


class WeightBindings:
    """Each step calls `hold`, then `refresh`, and `hand_out` unless it is replayed.

    If other code runs inside the step, it also calls `renew` before each unit. A unit that is
    handed nothing calls `borrow` for each of its calls.
    """

    def __init__(self, engine: Engine, state: ModelState, host: Host, options: Options) -> None:
        self._engine, self._state, self._host, self._options = engine, state, host, options
        self.resident = False  # every unit has its weights, as a capture needs
        self.low_memory = False  # memory ran out, so nothing is held or copied any more
        #: The plan and the epoch of the weights: those of this step, and those that the units have.
        self._held: Hashable = None
        self._handed_out: Hashable = None
        self._streamer = Streamer(host)

    def hold(self, plan: Plan, step_end: ExitStack) -> None:
        """Has the host keep the weights in place, if they fit. Raises `Unsupported`."""
        epoch = self._epoch(step_end)
        if epoch is None or (self._state.holds_memory and self._host.memory.under_pressure()):
            self._give_way(plan)
        self._held = None if epoch is None else (plan.token, epoch)
        step_end.callback(self._report_streaming)
        if self.low_memory:
            self._streamer.close()
        elif self._options.uses("streaming"):
            self._streamer.begin_step(plan, step_end, fits=epoch is not None)

    def refresh(self, plan: Plan, *, repack: bool, whole: bool) -> bool:
        """Whether our copies, and so the graphs that read them, now have this step's weights.

        Without `whole`, weights that were written to are left for `renew`.
        """
        if whole and self._is_filled() and plan.origins.changed():
            self._state.filled_for = None
        if self._held is not None and not self._is_filled():
            self._bind(plan, repack)
        return self._is_filled()

    def hand_out(self, plan: Plan, *, repack: bool) -> None:
        if self._is_filled() and self._held != self._handed_out:
            self._bind(plan, repack)

    def renew(self, plan: Plan, unit: Unit, *, repack: bool) -> None:
        """Gives the unit its weights again, if other code has changed them."""
        if unit.held is None:
            return
        current = plan.patched is None or self._host.weights.is_current(unit.structure.slots)
        if current and not plan.origins.changed_for(unit):
            return
        before, unit.held = unit.identity(), None
        if not self.low_memory:
            self._supply(plan, [unit], repack, filled=False)
        if unit.identity() != before:  # the next step sees which graphs still hold
            self._state.filled_for = None

    @contextmanager
    def borrow(self, unit: Unit, private: bool) -> Iterator[BoundWeights]:
        """For one call. The weights must be `private` if other layers run meanwhile."""
        with ExitStack() as stack:
            with recovering_from_memory():
                bound = unit.held or self._fetch(unit, stack, private)
                widened = bound.widened(self._host.compute_dtype)
            yield widened

    def release_optional_memory(self) -> None:
        """Gives up all optional memory on the device, for the rest of the run."""
        self._engine.status.say_once("VRAM ran out, so the run goes on without graphs and copies.")
        self.low_memory = True
        self._streamer.close()
        self._engine.background.give_way(self._host.device)
        self._engine.release_all(self._host.device)

    def end(self, plan: Plan | None) -> None:
        self._streamer.close()
        if plan is not None:
            self._take_back(plan)
        if not self._host.memory.may_keep_between_runs():
            self._state.release()

    def _report_streaming(self) -> None:
        self._state.report.streamed_bytes = self._streamer.bytes

    def _fetch(self, unit: Unit, stack: ExitStack, private: bool) -> BoundWeights:
        host, options = self._host, self._options
        if (bound := stack.enter_context(self._streamer.lend(unit))) is None:
            stack.close()
            weights = stack.enter_context(host.weights.lend(unit.structure.slots))
        else:
            # The host's layers leave our buffers alone, but the units inside this one need them.
            private = _has_inner_units(unit)
            if not (private or options.narrows):
                return bound
            weights = bound.widened(host.compute_dtype).given
        if options.narrows:
            weights = narrowing.narrowed(weights, unit.narrow_picks(host), options.precision)
        if private:
            weights = rebuilt(weights, [tensor.clone() for tensor in tensors_of(weights)])
            stack.close()
        return BoundWeights(unit.structure, weights)

    def _epoch(self, step_end: ExitStack) -> Hashable | None:
        if self.low_memory:
            return None
        if self._options.narrows:
            return self._options.precision, self._host.weights.epoch()
        return step_end.enter_context(self._host.weights.hold())

    def _is_filled(self) -> bool:
        return self._held is not None and self._held == self._state.filled_for

    def _bind(self, plan: Plan, repack: bool) -> None:
        state = self._state
        filled, state.filled_for = self._is_filled(), None
        if not self._supply(plan, plan.units, repack, filled=filled):
            return
        if not (self._options.narrows and filled):
            state.copies.commit()
        identity = plan.identity()
        state.keep_graphs_for(identity)
        self._handed_out = state.filled_for = self._held
        self.resident = identity is not None

    def _supply(self, plan: Plan, units: Sequence[Unit], repack: bool, *, filled: bool) -> bool:
        """With `filled`, our copies already have the weights of this epoch. False if it failed."""
        state = self._state
        supply = Supply(plan, self._host, state.copies)
        try:
            if self._options.narrows:
                state.pristine.release()
                if not filled:
                    supply.copy_narrowed(units, self._options.precision)
                supply.bind_narrowed(units)
            else:
                state.copies.groups.clear()
                supply.bind(units, repack=repack)
        except Exception as error:
            if not isinstance(error, Unsupported) and not is_out_of_memory(error):
                raise
            self._engine.status.say_once(f"weights are borrowed block by block: {summary(error)}.")
            self.low_memory = True
            self._give_way(plan)
            return False
        return True

    def _give_way(self, plan: Plan) -> None:
        self._take_back(plan)
        self._engine.release_all(self._host.device)

    def _take_back(self, plan: Plan) -> None:
        unbind(plan.units)
        self._handed_out, self.resident = None, False


_MOST_TWICE = 32 * 2**20  # bytes that are in VRAM both as the host gave them and as our copy


class _Wanted(NamedTuple):
    """A tensor that is better read from a buffer of ours."""

    unit: Unit
    position: int  # among the unit's tensors
    tensor: Tensor
    lasts: bool = True  # without that buffer, the unit can still be held
    cast: torch.dtype | None = None  # the buffer's type, if that is another


class Supply:
    """One pass over some of a plan's units, while `host.weights.hold()` holds.

    A copy is made only of weights that `plan.origins` can watch for writes.
    """

    def __init__(self, plan: Plan, host: Host, copies: WeightCopies) -> None:
        self._origins, self._host, self._copies = plan.origins, host, copies
        self._numbers = plan.numbers
        #: For each unit: its weights without their tensors; then those, and any derived one.
        self._lent: dict[Unit, tuple[Sequence[Weight], list[Tensor]]] = {}
        self._to_move: list[_Wanted] = []
        self._to_repack: list[_Wanted] = []

    def bind(self, units: Sequence[Unit], *, repack: bool) -> None:
        waiting = 0  # bytes to move
        for unit in units:
            unit.held, known = None, len(self._to_move)
            if not unit.structure.problem:
                self._borrow(unit, repack)
            waiting += sum(it.tensor.nbytes for it in self._to_move[known:])
            if waiting > _MOST_TWICE:
                waiting = 0
                self._copy(self._to_move)
        self._copy(self._to_move)
        self._copy(self._to_repack)
        for unit, (like, tensors) in self._lent.items():
            unit.held = self._bound(unit, like, tensors)

    def copy_narrowed(self, units: Sequence[Unit], precision: str) -> None:
        """Our copies take the place of the host's, for as many units as there is room for."""
        with self._host.weights.streaming():
            for unit in units:
                self._narrow(unit, precision)

    def bind_narrowed(self, units: Sequence[Unit]) -> None:
        for unit in units:
            kept = self._copies.groups.get(self._numbers[unit])
            unit.held = BoundWeights(unit.structure, *kept) if kept else None

    def _borrow(self, unit: Unit, repack: bool) -> None:
        slots = unit.structure.slots
        if (weights := self._host.weights.in_place(slots)) is None:
            self._origins.watch(unit, (), ())
            return
        tensors: list[Tensor] = []
        copied: list[Tensor] = []
        self._lent[unit] = hollow(weights), tensors
        for slot, weight in zip(slots, weights, strict=True):
            copied += self._order_copies(unit, slot, weight, tensors, repack)
        pairs = zip(slots, weights, strict=True)
        spatial = [slot for slot, weight in pairs if len(weight.shape) == 4]
        origins = self._origins_of(spatial) if repack and _derives(unit) else None
        on_device = [t for slot in slots if (t := slot.stored()).device == self._host.device]
        self._origins.watch(unit, [*copied, *(origins or ())], on_device)
        if origins is not None:
            used = self._host.weights.used_as(spatial[0]) if spatial else None
            derived = _derived(unit, tensors, used)
            self._to_repack += [_Wanted(unit, len(tensors), tensor) for tensor in derived]

    def _order_copies(
        self, unit: Unit, slot: Slot, weight: Weight, tensors: list[Tensor], repack: bool
    ) -> list[Tensor]:
        """Adds the weight's tensors to `tensors`. Returns what their copies will depend on."""
        orders: list[tuple[list[_Wanted], _Wanted]] = []
        in_place, cast = set(), casting.pending_cast(self._host, slot, weight)
        for position, tensor in enumerate(tensors_of([weight]), len(tensors)):
            tensors.append(tensor)
            if repack and _repacks(unit) and gains_from_repacking(tensor):
                orders.append((self._to_repack, _Wanted(unit, position, tensor, cast=cast)))
            elif _has_gaps(unit, tensor):
                orders.append((self._to_move, _Wanted(unit, position, tensor, False, cast)))
            elif self._host.weights.moves_between_runs(slot, tensor):
                lasts = tensor is weight and tensor.dtype == slot.stored().dtype
                orders.append((self._to_move, _Wanted(unit, position, tensor, lasts, cast)))
            elif repack and cast:  # a UNet's blocks are too short to hide a cast in each call
                orders.append((self._to_repack, _Wanted(unit, position, tensor, cast=cast)))
            else:
                in_place.add(storage_start(tensor))
        if not orders:
            return []
        if (origins := self._origins_of([slot], in_place)) is None:
            self._do_without([wanted for _, wanted in orders])
            return []
        for queue, wanted in orders:
            queue.append(wanted)
        return origins

    def _origins_of(
        self, slots: Sequence[Slot], in_place: Container[int] = ()
    ) -> list[Tensor] | None:
        """None if one cannot be watched. Storages that are read `in_place` need no watch."""
        origins = [t for slot in slots for t in self._host.weights.origins(slot)]
        origins = [t for t in origins if storage_start(t) not in in_place]
        return origins if all(map(can_watch, origins)) else None

    def _copy(self, wanted: list[_Wanted]) -> None:
        places = [
            ((self._numbers[it.unit], it.position), it.tensor, it.cast or it.tensor.dtype)
            for it in wanted
        ]
        missing = self._copies.missing_bytes(places)
        if missing and not self._host.memory.find_room(missing):
            self._do_without(wanted)
        else:
            for it, place in zip(wanted, places, strict=True):
                if it.unit in self._lent:
                    _, tensors = self._lent[it.unit]
                    tensors[it.position : it.position + 1] = [self._copies.copy(*place)]
            self._copies.fill()
        wanted.clear()

    def _do_without(self, wanted: list[_Wanted]) -> None:
        for it in wanted:
            if not it.lasts:  # a graph would outlive it
                self._lent.pop(it.unit, None)

    def _narrow(self, unit: Unit, precision: str) -> None:
        host, number, slots = self._host, self._numbers[unit], unit.structure.slots
        has_room = self._copies.groups.pop(number, None) is not None
        self._origins.watch(unit, (), ())
        if unit.structure.problem is not None or not host.weights.is_steady(slots):
            return
        origins, picks = self._origins_of(slots), unit.narrow_picks(host)
        stored = [slot.stored() for slot in slots]
        size = sum(t.numel() if index in picks else t.nbytes for index, t in enumerate(stored))
        if origins is not None and (has_room or host.memory.find_room(size)):
            self._origins.watch(unit, origins, ())
            with host.weights.lend(slots) as lent:
                weights = narrowing.narrowed(lent, picks, precision)
                sources = [*tensors_of(weights), *_derived(unit, tensors_of(lent))]
                bound = self._bound(unit, weights, self._copies.copy_at_once(number, sources))
            self._copies.groups[number] = bound.given, bound.derived

    def _bound(self, unit: Unit, like: Sequence[Weight], tensors: Sequence[Tensor]) -> BoundWeights:
        rest = iter(tensors)
        return casting.bind(self._host, unit.structure, rebuilt(like, rest), next(rest, None))


def unbind(units: Sequence[Unit]) -> None:
    for unit in units:
        unit.held = None


def _has_gaps(unit: Unit, tensor: Tensor) -> bool:
    """Compiled code would get a dense copy of it, which nothing watches."""
    if not isinstance(unit, Region) or tensor.is_contiguous():
        return False
    return bool(storage_start(densify(tensor)[0]) != storage_start(tensor))


def _has_inner_units(unit: Unit) -> bool:
    return isinstance(unit, RewrittenBlock) and bool(unit.rewrite.inner_list)


def _repacks(unit: Unit) -> bool:
    return isinstance(unit, RewrittenBlock) and unit.rewrite.derive is None


def _derives(unit: Unit) -> bool:
    return isinstance(unit, RewrittenBlock) and unit.rewrite.derive is not None


def _derived(
    unit: Unit, tensors: Sequence[Tensor], used: torch.dtype | None = None
) -> list[Tensor]:
    if not isinstance(unit, RewrittenBlock) or unit.rewrite.derive is None:
        return []
    (weight,) = (tensor for tensor in tensors if tensor.ndim == 4)
    if weight.itemsize == 1:
        return []
    weight = weight.to(used or weight.dtype)
    return [unit.rewrite.derive(weight).to(weight.dtype)]
