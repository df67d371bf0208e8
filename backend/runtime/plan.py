"""Divides a model into units for one run, and notices when the division no longer holds."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import nn

from ..base.packages import LIBRARIES
from ..base.watch import AttributeWatch, Watch
from ..host import Host
from ..model.classes import Classes
from ..model.families import Family, numbering, repeated_blocks
from ..model.structure import Structure
from ..torchutil import modules
from ..torchutil.writes import TensorWatch
from ..weights.copies import Origins
from .blocks import Layer, Region, Unit
from .rewritten import RewrittenBlock


class Plan:
    def __init__(self, model: nn.Module, family: Family, host: Host) -> None:
        self.model, self.classes = model, Classes(host)
        self._family, self._host = family, host
        before = Watch(_all_tables(model))
        found = [] if family.regions else repeated_blocks(model, host.layers.plain_layer)
        self._regions, self._numbering = set(found), numbering(found, host.layers.plain_layer)
        self.units = list({unit.module: unit for unit in self._divide(model)}.values())
        self.numbers = {unit: number for number, unit in enumerate(self.units)}
        regions = (unit for unit in self.units if isinstance(unit, Region))
        self.region_numbers: dict[Unit, int] = {unit: n for n, unit in enumerate(regions)}
        self._rest = Structure(model, host, self.classes, {unit.module for unit in self.units})
        structures = [self._rest, *(unit.structure for unit in self.units)]
        # One watch over everything takes half as long as asking each structure.
        watched = {module: names for s in structures for module, names in s.watched.items()}
        self._attributes = AttributeWatch(watched, host.layers.is_bookkeeping)
        self._containers = Watch(chain.from_iterable(s.containers for s in structures))
        #: Why other code may run inside a step, if the model itself shows it.
        self.patched = next((s.problem for s in structures if s.problem), None)
        if any(structure.callouts for structure in structures):
            self.patched = "some of its layers run outside compiled code"
        if any(modules.has_hooks(structure.root) for structure in structures):
            self.patched = "a block has a forward hook"
        if self._rest.packages - host.code.packages - LIBRARIES:
            self.patched = "other code added layers to the model"
        #: Stands for this plan where a reference to it would keep the model alive.
        self.token = object()
        stored = [slot.stored() for s in structures if not s.problem for slot in s.slots]
        self._moves = TensorWatch(
            moves=[weight for weight in stored if weight.device == host.device]
        )
        self.origins = Origins(host.device)
        # Our watches begin after the reading, so they miss what another thread did meanwhile.
        self._is_torn = before.changed()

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
                yield RewrittenBlock(structure, self.classes, rewrite)
                yield from chain.from_iterable(map(self._divide, inner))
            elif self._family.replayable and _has_parameters(self._host.layers.plain_layer(child)):
                # A replay must read every weight from where we can vouch for it.
                yield Layer(Structure(child, self._host, self.classes), self.classes)
            else:
                yield from self._divide(child)

    def changed(self) -> bool:
        return (
            self._is_torn
            or self._attributes.changed()
            or self._containers.changed()
            or self.classes.changed()
            or self._moves.changed()
        )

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

    def why_not_resident(self) -> str:
        if any(unit.held is not None and not unit.held.capturable for unit in self.units):
            return "no CUDA graph can hold the host's operator for its quantised layers"
        return "the weights are not all ready in VRAM"


def _all_tables(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        yield from (vars(module), *modules.tables(module))


def _has_parameters(layer: nn.Module) -> bool:
    return next(layer.parameters(recurse=False), None) is not None
