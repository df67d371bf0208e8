"""Divides a model into units for one run, and notices when the division no longer holds."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import nn

from ..base.packages import LIBRARIES, package_of
from ..base.watch import AttributeWatch, Watch
from ..host import Host
from ..model.classes import Classes
from ..model.families import (
    Family,
    added_blocks,
    cores,
    is_most_of,
    is_worth_compiling,
    numbering,
    parts,
    repeated_blocks,
    repeated_parts,
)
from ..model.settings import Drift
from ..model.structure import Structure
from ..torchutil import modules
from ..torchutil.writes import TensorWatch
from ..weights.copies import Origins
from .blocks import Layer, Region, Unit
from .rewritten import RewrittenBlock


class Plan:
    def __init__(self, model: nn.Module, family: Family, host: Host) -> None:
        self.model, self.classes = model, Classes(host)
        self._family, self._host, self._drift = family, host, Drift()
        before, plain = Watch(_all_tables(model)), host.layers.plain_layer
        found = []
        if not family.regions:
            found = repeated_blocks(model, plain) or repeated_parts(model, plain)
        self._regions, self._numbering = set(found), numbering(found, plain)
        #: Blocks that other code has added, and of which most cannot be compiled.
        self._left: set[nn.Module] = set()
        own = host.code.packages | LIBRARIES
        packages = own | {package_of(type(model).__module__)}
        for block in (added := added_blocks(model, self._is_known, packages, plain)):
            self._regions.update(inner := cores(block, plain))
            self._left.update([] if is_most_of(inner, block) else [block])
        self.units = list({unit.module: unit for unit in self._divide(model)}.values())
        self.numbers = {unit: number for number, unit in enumerate(self.units)}
        self._rest = Structure(model, host, self.classes, {unit.module for unit in self.units})
        structures = self._structures = [self._rest, *(unit.structure for unit in self.units)]
        self._attributes = self._watch_attributes()
        self._containers = Watch(chain.from_iterable(s.containers for s in structures))
        #: Why other code may run inside a step, if the model itself shows it.
        self.patched = next((s.problem for s in structures if s.problem), None)
        if any(structure.callouts for structure in structures):
            self.patched = "some of its layers run outside compiled code"
        if any(modules.has_hooks(s.root) or s.is_wrapped for s in structures):
            self.patched = "a block has a forward hook"
        if added or self._rest.packages - own:
            self.patched = "other code added layers to the model"
        self._rest.runs_as_it_is = self.patched is not None  # no graph stands for the whole step
        #: Stands for this plan where a reference to it would keep the model alive.
        self.token = object()
        slots = (slot for s in structures if not s.problem for slot in s.slots)
        stored = [slot.stored() for slot in slots if not host.weights.is_moved_in_steps(slot)]
        self._moves = TensorWatch(
            moves=[weight for weight in stored if weight.device == host.device]
        )
        self.origins = Origins(host.device)
        # Our watches begin after the reading, so they miss what another thread did meanwhile.
        self._is_torn = before.changed()

    def _is_region(self, module: nn.Module) -> bool:
        return module in self._regions or type(module) in self._family.regions

    def _is_known(self, module: nn.Module) -> bool:
        """An added block may have single layers that a rewrite would take."""
        rewrites = self._family.rewrites if modules.child_table(module) else ()
        return self._is_region(module) or any(rewrite.applies(module) for rewrite in rewrites)

    def _divide(self, module: nn.Module) -> Iterator[Unit]:
        for child in module.children():
            rewrite = next((r for r in self._family.rewrites if r.applies(child)), None)
            if self._is_region(child):
                yield from self._region(child)
            elif child in self._left:
                yield from self._around(child, list(self._divide(child)))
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

    def _region(self, block: nn.Module) -> Iterator[Unit]:
        layers = self._host.layers
        if self.classes.is_overridden(block, ["forward"] if layers.inner_forward(block) else []):
            inner = parts(block, layers.plain_layer)
            yield from self._around(block, list(chain.from_iterable(map(self._region, inner))))
        else:
            structure = Structure(
                block, self._host, self.classes, sealed=self._numbering, split=True,
                drift=self._drift,
            )  # fmt: skip
            yield Region(structure, self.classes)
            for layer in structure.callouts:  # such as an attention that a cache's hook may skip
                is_wrapped = layers.inner_forward(layer) and not layers.is_opaque(layer)
                if is_wrapped and is_worth_compiling(layer, layers.plain_layer):
                    yield from self._region(layer)

    def _around(self, block: nn.Module, inner: list[Unit]) -> list[Unit]:
        """A block that runs as it is, and shows in the status for that, and the units inside it."""
        structure = Structure(block, self._host, self.classes, {unit.module for unit in inner})
        kind = type(block).__name__
        structure.problem = (
            structure.problem or f"other code added a {kind}, which has convolutions"
        )
        return [Region(structure, self.classes), *inner]

    def _watch_attributes(self) -> AttributeWatch:
        """One watch over everything takes half as long as asking each structure."""
        watched = {module: names for s in self._structures for module, names in s.watched.items()}
        return AttributeWatch(watched, self._host.layers.is_bookkeeping)

    def changed(self) -> bool:
        if self._is_torn or self._containers.changed() or self.classes.changed():
            return True
        if self._moves.changed() or self._drift.matters():
            return True
        if self._attributes.changed():  # perhaps only those that no code reads
            if any(structure.changed() for structure in self._structures):
                return True
            self._attributes = self._watch_attributes()
        return False

    def outline_changed(self) -> bool:
        """Of all but the units."""
        return self._is_torn or self._rest.changed()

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
