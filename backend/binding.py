"""Gives each unit the weights that the host holds in place, or our copies of them."""

from collections.abc import Sequence

from torch import Tensor

from . import memory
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
                loans[unit] = tensors

    places = [(unit, index) for unit, tensors in loans.items() for index in range(len(tensors))]
    to_move, to_repack = [], []
    for place, (unit, index) in enumerate(places):
        weight = loans[unit][index]
        if repack and isinstance(unit, Rewritten) and gains_from_repacking(weight):
            to_repack.append((place, weight))
        elif host.moves_between_runs(unit.structure.slots[index]):
            to_move.append((place, weight))
    for wanted in (to_move, to_repack):
        missing = derived.missing_bytes(wanted)
        if missing == 0 or memory.find_room(host, missing):
            for place, weight in wanted:
                unit, index = places[place]
                loans[unit][index] = derived.copy(place, weight)
    derived.commit()

    for unit, tensors in loans.items():
        unit.held = Bound(unit.structure, tensors)


def unbind(units: Sequence[Unit]) -> None:
    for unit in units:
        unit.held = None
