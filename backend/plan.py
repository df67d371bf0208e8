"""Divides a model into units for one run, and notices when the division no longer holds."""

from collections.abc import Iterator
from itertools import chain

from torch import nn

from .classes import Classes
from .compiler import modules
from .families import Family, numbering, repeated_blocks
from .host import Host
from .structure import Structure
from .units import Layer, Region, Rewritten, Unit
from .values import LIBRARIES
from .watch import AttributeWatch, Watch


class Plan:
    def __init__(self, model: nn.Module, family: Family, host: Host) -> None:
        self.model, self.classes = model, Classes(host)
        self._family, self._host = family, host
        found = [] if family.regions else repeated_blocks(model)
        self._regions, self._numbering = set(found), numbering(found)
        self.units = list({unit.module: unit for unit in self._divide(model)}.values())
        self._rest = Structure(model, host, self.classes, {unit.module for unit in self.units})
        structures = [self._rest, *(unit.structure for unit in self.units)]
        # One watch over everything takes half as long as asking each structure.
        watched = {module: names for s in structures for module, names in s.watched.items()}
        self._attributes = AttributeWatch(watched, host.is_bookkeeping)
        self._containers = Watch(chain.from_iterable(s.containers for s in structures))
        #: Why other code may run inside a step, if the model itself shows it.
        self.patched = next((s.problem for s in structures if s.problem), None)
        if any(structure.callouts for structure in structures):
            self.patched = "some of its layers run outside compiled code"
        if any(modules.has_hooks(structure.root) for structure in structures):
            self.patched = "a block has a forward hook"
        if self._rest.packages - host.packages - LIBRARIES:
            self.patched = "other code added layers to the model"
        #: Stands for this plan where a reference to it would keep the model alive.
        self.token = object()
        stored = [slot.stored() for s in structures if not s.problem for slot in s.slots]
        self._weights = [weight.data_ptr for weight in stored if weight.device == host.device]
        self._addresses = self._current_addresses()

    def _divide(self, module: nn.Module) -> Iterator[Unit]:
        for child in module.children():
            rewrite = next((r for r in self._family.rewrites if r.applies(child)), None)
            if child in self._regions or type(child) in self._family.regions:
                structure = Structure(
                    child, self._host, self.classes, sealed=self._numbering, split=True
                )
                yield Region(structure, self.classes)
            elif rewrite is not None:
                inner = [getattr(child, rewrite.inner_list)] if rewrite.inner_list else []
                structure = Structure(child, self._host, self.classes, inner)
                yield Rewritten(structure, self.classes, rewrite)
                yield from chain.from_iterable(map(self._divide, inner))
            elif self._family.replayable and next(child.parameters(False), None) is not None:
                # A replay must read every weight from where we can vouch for it.
                yield Layer(Structure(child, self._host, self.classes), self.classes)
            else:
                yield from self._divide(child)

    def changed(self) -> bool:
        return (
            self._attributes.changed()
            or self._containers.changed()
            or self.classes.changed()
            or self._addresses != self._current_addresses()  # assigning `.data` changes only this
        )

    def _current_addresses(self) -> list[int]:
        return [address() for address in self._weights]

    def identity(self) -> tuple[object, ...] | None:
        """Equal for two plans if one's graphs serve the other. None if a weight is not held."""
        addresses = [unit.identity() for unit in self.units]
        if self._rest.slots or None in addresses:
            return None
        keys = [unit.structure.key for unit in self.units]
        # A graph has guards for what it read of these very objects.
        outer = [self._rest, *(u.structure for u in self.units if not isinstance(u, Region))]
        unguarded = [id(value) for structure in outer for value in structure.unguarded]
        return (self._rest.key, *keys, *addresses, *unguarded)
