"""Gives each unit the weights that the host holds in place, or our copies of them."""

from collections.abc import Sequence

from torch import Tensor

from . import fp8, memory
from .derived import DerivedWeights, gains_from_repacking
from .host import Host
from .units import Bound, Rewritten, Unit


def bind(units: Sequence[Unit], host: Host, derived: DerivedWeights, *, repack: bool) -> None:
    """Call it while `host.hold_weights()` holds, and again whenever the epoch changes."""
    loans: dict[Unit, list[Tensor]] = {}
    for unit in units:
        unit.held = None
        if unit.structure.problem is None:
            tensors = host.in_place(unit.structure.slots)
            if tensors is not None:
                loans[unit] = [*tensors, *(_derived(unit, tensors) if repack else ())]

    places = [(unit, index) for unit, tensors in loans.items() for index in range(len(tensors))]
    to_move, to_repack = [], []
    for place, (unit, index) in enumerate(places):
        weight, slots = loans[unit][index], unit.structure.slots
        if index >= len(slots) or (repack and _repacks(unit) and gains_from_repacking(weight)):
            to_repack.append((place, weight))
        elif host.moves_between_runs(slots[index]):
            to_move.append((place, weight))
    passing = set()  # units with a weight that would be freed while a graph still reads it
    for wanted in (to_move, to_repack):
        missing = derived.missing_bytes(wanted)
        has_room = missing == 0 or memory.find_room(host, missing)
        for place, weight in wanted:
            unit, index = places[place]
            if has_room:
                loans[unit][index] = derived.copy(place, weight)
            elif index >= len(unit.structure.slots):
                del loans[unit][index]
            elif wanted is to_move and weight.dtype != unit.structure.slots[index].stored().dtype:
                passing.add(unit)
    derived.commit()

    for unit, tensors in loans.items():
        unit.held = None if unit in passing else _bound(unit, tensors)


def bind_in_fp8(
    units: Sequence[Unit], host: Host, derived: DerivedWeights, *, filled: bool
) -> None:
    """Our copies take the place of the host's, for as many units as there is room for.

    With `filled`, they are already those of this epoch.
    """
    if not filled:
        with host.streaming():
            for number, unit in enumerate(units):
                _copy_in_fp8(unit, number, host, derived)
        derived.commit()
    for number, unit in enumerate(units):
        tensors = derived.group(number)
        unit.held = _bound(unit, tensors) if tensors else None


def _copy_in_fp8(unit: Unit, number: int, host: Host, derived: DerivedWeights) -> None:
    slots, picks = unit.structure.slots, unit.fp8_picks
    if unit.structure.problem is not None or not host.is_steady(slots):
        return
    size = sum(s.stored().numel() if i in picks else s.stored().nbytes for i, s in enumerate(slots))
    if derived.group(number) or memory.find_room(host, size):
        with host.lend(slots) as lent:
            derived.copy_group(number, [*fp8.narrowed(lent, picks), *_derived(unit, lent)])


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


def _bound(unit: Unit, tensors: list[Tensor]) -> Bound:
    if isinstance(unit, Rewritten) and len(tensors) > len(unit.structure.slots):
        return Bound(unit.structure, tensors[:-1], tensors[-1])
    return Bound(unit.structure, tensors)
