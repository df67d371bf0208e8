"""Gives each unit the weights that the host holds in place, or our copies of them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from . import memory
from .derived import DerivedWeights, gains_from_repacking
from .host import Host
from .units import Bound, Rewritten, Unit
from .weights import narrowing
from .weights.formats import Weight, hollow, rebuilt, tensors_of

_MOST_TWICE = 32 * 2**20  # bytes that are in VRAM both as the host gave them and as our copy


class _Wanted(NamedTuple):
    """A tensor that is better read from a buffer of ours."""

    unit: Unit
    position: int  # among the unit's tensors
    tensor: Tensor
    lasts: bool = True  # without that buffer, the unit can still be held


def bind(units: Sequence[Unit], host: Host, derived: DerivedWeights, *, repack: bool) -> None:
    """Call it while `host.hold_weights()` holds, and again whenever the epoch changes."""
    derived.groups.clear()
    held: dict[Unit, Sequence[Weight]] = {}
    loans: dict[Unit, list[Tensor]] = {}  # their tensors, then any that is derived from them
    numbers = {unit: number for number, unit in enumerate(units)}
    to_move: list[_Wanted] = []
    to_repack: list[_Wanted] = []
    waiting = 0  # bytes to move

    def copy(wanted: list[_Wanted]) -> None:
        places = [((numbers[it.unit], it.position), it.tensor) for it in wanted]
        if (missing := derived.missing_bytes(places)) and not memory.find_room(host, missing):
            for it in (it for it in wanted if not it.lasts):  # a graph would outlive it
                loans.pop(it.unit, None)
        else:
            for it, (place, tensor) in zip(wanted, places, strict=True):
                if it.unit in loans:
                    loans[it.unit][it.position : it.position + 1] = [derived.copy(place, tensor)]
            derived.fill()
        wanted.clear()

    for unit in units:
        unit.held = None
        if unit.structure.problem or (weights := host.in_place(unit.structure.slots)) is None:
            continue
        known, tensors = len(to_move), loans.setdefault(unit, [])
        for slot, weight in zip(unit.structure.slots, weights, strict=True):
            for tensor in tensors_of([weight]):
                if repack and _repacks(unit) and gains_from_repacking(tensor):
                    to_repack.append(_Wanted(unit, len(tensors), tensor))
                elif host.moves_between_runs(slot, tensor):
                    lasts = tensor is weight and tensor.dtype == slot.stored().dtype
                    to_move.append(_Wanted(unit, len(tensors), tensor, lasts))
                tensors.append(tensor)
        if repack:
            to_repack += [_Wanted(unit, len(tensors), t) for t in _derived(unit, tensors)]
        held[unit] = hollow(weights)
        waiting += sum(it.tensor.nbytes for it in to_move[known:])
        if waiting > _MOST_TWICE:
            waiting = 0
            copy(to_move)
    copy(to_move)
    copy(to_repack)
    derived.commit()

    for unit, tensors in loans.items():
        unit.held = _bound(unit, held[unit], tensors)


def bind_in_fp8(
    units: Sequence[Unit], host: Host, derived: DerivedWeights, *, filled: bool
) -> None:
    """Our copies take the place of the host's, for as many units as there is room for.

    With `filled`, they are already those of this epoch.
    """
    if not filled:
        known, derived.groups = set(derived.groups), {}
        with host.streaming():
            for number, unit in enumerate(units):
                _copy_in_fp8(unit, number, host, derived, has_room=number in known)
        derived.commit()
    for number, unit in enumerate(units):
        unit.held = Bound(unit.structure, *kept) if (kept := derived.groups.get(number)) else None


def _copy_in_fp8(
    unit: Unit, number: int, host: Host, derived: DerivedWeights, *, has_room: bool
) -> None:
    slots, picks = unit.structure.slots, unit.fp8_picks(host)
    if unit.structure.problem is not None or not host.is_steady(slots):
        return
    size = sum(s.stored().numel() if i in picks else s.stored().nbytes for i, s in enumerate(slots))
    if has_room or memory.find_room(host, size):
        with host.lend(slots) as lent:
            weights = narrowing.narrowed(lent, picks)
            sources = [*tensors_of(weights), *_derived(unit, tensors_of(lent))]
            bound = _bound(unit, weights, derived.copy_at_once(number, sources))
        derived.groups[number] = bound.given, bound.derived


def unbind(units: Sequence[Unit]) -> None:
    for unit in units:
        unit.held = None


def _repacks(unit: Unit) -> bool:
    return isinstance(unit, Rewritten) and unit.rewrite.derive is None


def _derived(unit: Unit, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(unit, Rewritten) or unit.rewrite.derive is None:
        return []
    (weight,) = (tensor for tensor in tensors if tensor.ndim == 4)
    return [unit.rewrite.derive(weight).to(weight.dtype)] if weight.dtype.itemsize > 1 else []


def _bound(unit: Unit, like: Sequence[Weight], tensors: Sequence[Tensor]) -> Bound:
    rest = iter(tensors)
    return Bound(unit.structure, rebuilt(like, rest), next(rest, None))
