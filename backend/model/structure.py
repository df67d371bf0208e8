"""Reads a block's structure, and builds twins of it that run on any weights."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..base.checksum import digest
from ..base.override import Substitute
from ..base.packages import package_of
from ..base.watch import AttributeWatch, Watch, containers_in
from ..host import Host
from ..host.weights import Slot
from ..ops.callouts import Callout, OpaqueLinear, linear_callout
from ..torchutil import modules
from ..torchutil.values import SCALARS, Positive, Sealed, describe, is_plain, mutable_parts
from ..weights.formats import Packed, PackedLinear, Weight
from .classes import Classes

#: By owner and name, attributes that count blocks off, and whether all of that kind are above 0.
Numbering = Mapping[tuple[nn.Module, str], bool]


class Structure:
    """All that decides what a module computes, given its weights and arguments.

    Modules in `outside` are left to other owners. Hooks on the root are no problem here,
    because they run around whatever stands in for its `forward`. Attributes in `sealed` stay out
    of the key, so traced code may not use them. With `split`, layers that only the host can run
    become callouts.
    """

    def __init__(
        self,
        root: nn.Module,
        host: Host,
        classes: Classes,
        outside: Collection[nn.Module] = (),
        sealed: Numbering | None = None,
        split: bool = False,
    ) -> None:
        self.root = root
        self.slots: list[Slot] = []
        self.lines: list[str] = []
        self.unguarded: list[object] = []  # attribute values that the key does not cover
        self.packages: set[str] = set()
        self.problem: str | None = None
        self.callouts: dict[nn.Module, Callout] = {}
        self._host, self._outside, self._sealed, self._split = host, outside, sealed or {}, split
        self._attributes: dict[nn.Module, dict[str, object]] = {}
        self.containers: list[Any] = []
        self.watched: dict[nn.Module, list[str]] = {}
        self._packed: set[nn.Module] = set()
        # A twin is made from these, since another thread may be changing the modules by then.
        self._weights: dict[nn.Module, dict[str, bool]] = {}  # whether each is there
        self._children: dict[nn.Module, dict[str, nn.Module | None]] = {}
        self._plain: dict[nn.Module, nn.Module] = {}  # by the adapter around it
        self._read(root, "", classes)
        self.key = digest("\n".join(self.lines))
        self._watches = (
            Watch(self.containers),
            AttributeWatch(self.watched, host.layers.is_bookkeeping),
        )

    def changed(self) -> bool:
        return self._watches[0].changed() or self._watches[1].changed()

    def _read(self, module: nn.Module, path: str, classes: Classes) -> None:
        outer, module = module, self._host.layers.plain_layer(module)
        if outer is not module:
            self._plain[outer] = module
            self.containers.append(modules.child_table(outer))
        _, problem = classes.read(type(module))
        class_name, _ = classes.read(self._host.layers.twin_class(module))
        if module is not self.root and modules.has_hooks(module):
            problem = "a layer inside has a forward hook"
        if modules.is_compiled(module):
            problem = "torch.compile was applied to it"
        self.problem = self.problem or problem or self._host.layers.unsupported(module)
        first_slot, packed = len(self.slots), self._host.layers.is_packed(module)
        if not packed:
            self.packages.add(package_of(type(module).__module__))
        unguarded = [] if packed else self.unguarded
        self.containers += modules.tables(module)
        watched = self.watched[module] = [*modules.TABLES]

        texts = []
        attributes = self._attributes[module] = {}
        for name, value in modules.attributes(module):
            if self._host.layers.is_bookkeeping(name):
                continue
            watched.append(name)
            sealed = (module, name) in self._sealed
            if isinstance(value, Substitute) and value.foreign is None:
                continue
            if type(value) in SCALARS and not sealed:
                attributes[name] = value
                texts.append(f"{name}={describe(value)}")
            elif isinstance(value, Tensor):
                attributes[name] = value
                self.slots.append(Slot(module, name))
                texts.append(f"{name}=tensor")
            elif callable(getattr(type(module), name, None)):
                # Undoing a patch tends to leave the original behind as a bound method.
                if value != getattr(type(module), name).__get__(module):
                    owner = type(module).__name__
                    self.problem = self.problem or f"other code replaced {name} of a {owner}"
            elif is_plain(value) and not sealed:
                attributes[name] = value
                self.containers += mutable_parts(value)
                texts.append(f"{name}={describe(value)}")
            elif self._is_helper(value):
                attributes[name] = _HELPER
                texts.append(f"{name}={self._read_helper(value, f'{path}.{name}', classes)}")
            else:
                positive = self._sealed.get((module, name))
                attributes[name] = _POSITIVE if positive else _UNGUARDED
                unguarded.append(value)
                texts.append(f"{name}={'positive' if positive else 'unguarded'}")
        self._weights[module] = {name: w is not None for name, w in modules.weights(module)}
        for name, is_there in self._weights[module].items():
            if is_there:
                self.slots.append(Slot(outer, name))
            texts.append(f"{name}={'tensor' if is_there else None}")
        for name in self._host.layers.weight_attributes(module):
            watched.append(name)
            self.containers += containers_in(getattr(module, name, None))
        if packed:  # its format stands for its code and its attributes
            self._packed.add(module)
            names = ["weight"] if module.bias is None else ["bias", "weight"]
            self.slots[first_slot:] = [Slot(module, name) for name in names]
            class_name, texts = f"packed {module.in_features} to {module.out_features}", names
        self.lines.append(f"{path or '.'}: {class_name} {' '.join(sorted(texts))}")

        self._children[module] = dict(modules.children(module))
        for name, child in self._children[module].items():
            if child is None or child in self._outside:
                self.lines.append(f"{path}.{name}: {type(child).__name__}")
            elif self._split and self._host.layers.is_opaque(child):
                label = f"the layer {path}.{name}".replace(" .", " ")
                self.callouts.setdefault(child, linear_callout(label, child))
                width = getattr(child, "out_features", None)
                self.lines.append(f"{path}.{name}: {self.callouts[child].name}, {width}")
            else:
                self._read(child, f"{path}.{name}", classes)

    def _is_helper(self, value: object) -> bool:
        """An object of the model's own that it calls, such as an attention processor."""
        own = package_of(type(value).__module__) in self._host.code.packages
        if not (own and callable(value) and hasattr(value, "__dict__")):
            return False
        return all(is_plain(part) or _is_activation(part) for part in vars(value).values())

    def _read_helper(self, helper: object, path: str, classes: Classes) -> str:
        class_name, problem = classes.read(type(helper))
        self.problem = self.problem or problem
        self.containers += mutable_parts(vars(helper))
        settings = {}
        for name, part in sorted(vars(helper).items()):
            if isinstance(part, nn.Module):
                self._read(part, f"{path}.{name}", classes)
            else:
                settings[name] = part
        return f"{class_name} {describe(settings)}"

    def twin(
        self, weights: Sequence[Weight], uses: list[str] | None = None, hollow: bool = False
    ) -> nn.Module:
        """A private copy that computes with `weights`, given in the order of `slots`.

        With `uses`, unguarded attributes are sealed and their use is noted there.
        With `hollow`, outside modules become empty lists instead of being shared.
        """
        return self._twin(self.root, iter(weights), uses, hollow)

    def _twin(
        self, module: nn.Module, weights: Iterator[Weight], uses: list[str] | None, hollow: bool
    ) -> nn.Module:
        module = self._plain.get(module, module)
        if module in self._packed:
            bias = None if module.bias is None else next(weights)
            return self._packed_twin(module, next(weights), bias)
        attributes = self._host.layers.twin_attributes(module)
        for name, value in self._attributes[module].items():
            if isinstance(value, Tensor):
                value = next(weights)
            elif value is _HELPER:
                real = getattr(module, name)
                value = real if uses is None else self._twin_of_helper(real, uses)
            elif value is _UNGUARDED or value is _POSITIVE:
                seal = Positive if value is _POSITIVE else Sealed
                label = f"{type(module).__name__}.{name}"
                value = getattr(module, name) if uses is None else seal(label, uses)
            elif isinstance(value, list | dict | set):
                value = copy.deepcopy(value)
            attributes[name] = value
        own = {n: next(weights) if there else None for n, there in self._weights[module].items()}
        if isinstance(own.get("weight"), Packed):
            return self._packed_twin(module, own["weight"], own.get("bias"))
        children = {}
        for name, child in self._children[module].items():
            if child in self._outside:
                child = nn.ModuleList() if hollow else child
            elif child in self.callouts:
                child = self.opaque_twin(child)
            elif child is not None:
                child = self._twin(child, weights, uses, hollow)
            children[name] = child
        return modules.assemble(self._host.layers.twin_class(module), attributes, own, children)

    def opaque_twin(self, layer: nn.Module) -> nn.Module:
        """What stands for one of the layers in `callouts`."""
        twin = OpaqueLinear(self.callouts[layer], layer)
        vars(twin).update(self._host.layers.stand_in_attributes())
        return twin

    def _packed_twin(self, layer: Any, weight: Any, bias: Any) -> nn.Module:
        twin = PackedLinear(weight, bias, (layer.out_features, layer.in_features))
        vars(twin).update(self._host.layers.stand_in_attributes())
        return twin

    def _twin_of_helper(self, helper: object, uses: list[str]) -> object:
        twin = object.__new__(type(helper))  # `copy` would leave a note on its class
        for name, part in vars(helper).items():
            if isinstance(part, nn.Module):
                vars(twin)[name] = self._twin(part, iter(()), uses, hollow=False)
            else:
                vars(twin)[name] = copy.deepcopy(part) if containers_in(part) else part
        return twin


_UNGUARDED, _POSITIVE, _HELPER = object(), object(), object()


def _is_activation(value: object) -> bool:
    if not isinstance(value, nn.Module) or type(value).__module__ != nn.ReLU.__module__:
        return False
    return not value.state_dict() and all(type(v) in SCALARS for _, v in modules.attributes(value))


def watch_state(twin: nn.Module) -> Watch:
    """Notices a forward pass that stores something on its modules."""
    containers = []
    for module in twin.modules():
        containers += [vars(module), *modules.tables(module)]
        for _, value in modules.attributes(module):
            may_be_helper = callable(value) and not issubclass(type(value), Sealed | type)
            containers += containers_in(getattr(value, "__dict__", 0) if may_be_helper else value)
    return Watch(containers)
