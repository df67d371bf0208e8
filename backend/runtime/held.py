"""Watches the weights that units hold, for the graphs that read them before a unit's turn."""

from collections.abc import Callable, Hashable

from ..host import Host
from ..torchutil.writes import TensorWatch, can_watch
from .blocks import Unit
from .plan import Plan


class HeldWatch:
    def __init__(self, unit: Unit, host: Host) -> None:
        self._unit, self._held = unit, unit.held
        self.identity: Hashable = unit.identity()
        origins = [t for slot in unit.structure.slots for t in host.weights.origins(slot)]
        self.sees_writes = all(map(can_watch, origins))
        self._watch = TensorWatch(writes=origins, moves=origins)

    def is_outdated(self) -> bool:
        return self._unit.held is not self._held

    def changed(self) -> bool:
        """A launch from Python counts as a write. A replay does not."""
        return self._unit.held is not self._held or self._watch.changed()


class HeldWeights:
    """`graphs.ranges.UnitWeights` for one plan. It refers to the weights."""

    def __init__(self, plan: Plan, host: Host, renew: Callable[[Unit], None]) -> None:
        self.plan, self._host, self._renew = plan, host, renew
        self._watches: dict[int, HeldWatch] = {}

    def latest(self, number: int) -> HeldWatch | None:
        watch = self._watches.get(number)
        if watch is None or watch.is_outdated():
            watch = self._watches[number] = HeldWatch(self.plan.units[number], self._host)
        return None if watch.identity is None else watch

    def fresh(self, number: int) -> HeldWatch | None:
        watch = self._watches.get(number)
        if watch is None or watch.changed():
            self._renew(unit := self.plan.units[number])
            watch = self._watches[number] = HeldWatch(unit, self._host)
        return None if watch.identity is None else watch
