"""Reads a block's structure, and builds twins of it that run on any weights.

A twin is a private copy of a block's modules, without the block's weights.
"""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import Tensor, nn

from ..base.checksum import digest
from ..base.override import Substitute, is_replaced
from ..base.packages import package_of
from ..base.watch import AttributeWatch, Watch
from ..host import Host
from ..host.weights import Slot
from ..ops.callouts import Callout, OpaqueLinear, linear_callout
from ..torchutil import modules
from ..torchutil.values import (
    SCALARS,
    Positive,
    Sealed,
    containers_in,
    describe,
    is_plain,
    mutable_parts,
)
from ..weights.formats import Packed, PackedLinear, Weight
from .classes import Classes

#: By owner and name, attributes that count blocks off, and whether all of that kind are above 0.
Numbering = Mapping[tuple[nn.Module, str], bool]


class _Attribute(Enum):
    """Marks a value that a twin shares with its module, unless the twin is to be traced."""

    HELPER = auto()  # a trace gets a twin of it
    UNGUARDED = auto()  # a trace gets a seal
    POSITIVE = auto()  # a trace gets a seal that may be compared with 0


@dataclass
class _Layer:
    """One module as it was read. Twins are made from this, since another thread may change it."""

    module: nn.Module  # without the adapter around it, if there is one
    is_packed: bool
    attributes: dict[str, object] = field(default_factory=dict)
    has_weight: dict[str, bool] = field(default_factory=dict)
    children: dict[str, nn.Module | None] = field(default_factory=dict)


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
        self.slots: list[Slot] = []  # its weights, in the order that a twin takes them
        self.lines: list[str] = []  # the key in readable form
        self.settings: dict[str, str] = {}
        self.unguarded: list[object] = []  # attribute values that the key does not cover
        self.packages: set[str] = set()
        self.problem: str | None = None  # why it must run as it is
        self.callouts: dict[nn.Module, Callout] = {}
        #: What a `Watch` and an `AttributeWatch` need to notice that it has changed.
        self.containers: list[Any] = []
        self.watched: dict[nn.Module, list[str]] = {}
        self._host, self._classes, self._outside = host, classes, outside
        self._sealed, self._split = sealed or {}, split
        self._layers: dict[nn.Module, _Layer] = {}
        self._read(root, "")
        self.key = digest("\n".join(self.lines))
        self._container_watch = Watch(self.containers)
        self._attribute_watch = AttributeWatch(self.watched, host.layers.is_bookkeeping)

    def changed(self) -> bool:
        return self._container_watch.changed() or self._attribute_watch.changed()

    def _read(self, outer: nn.Module, path: str) -> None:
        host = self._host.layers
        module, first_slot = host.plain_layer(outer), len(self.slots)
        layer = self._layers[outer] = _Layer(module, host.is_packed(module))
        self.problem = self.problem or self._problem_of(module)
        self._note_what_to_watch(outer, module)
        class_name, _ = self._classes.read(host.twin_class(module))

        texts = []
        for name, value in modules.attributes(module):
            if not host.is_bookkeeping(name):
                self.watched[module].append(name)
                if text := self._read_attribute(layer, name, value, path):
                    texts.append(f"{name}={text}")
        for name, weight in modules.weights(module):
            layer.has_weight[name] = weight is not None
            if weight is not None:
                self.slots.append(Slot(outer, name))
            texts.append(f"{name}={None if weight is None else 'tensor'}")
        if layer.is_packed:  # its format stands for its code and its attributes
            texts = ["weight"] if module.bias is None else ["bias", "weight"]
            self.slots[first_slot:] = [Slot(module, name) for name in texts]
            class_name = f"packed {module.in_features} to {module.out_features}"
        else:
            self.packages.add(package_of(type(module).__module__))
        self.lines.append(f"{path or '.'}: {class_name} {' '.join(sorted(texts))}")

        layer.children = dict(modules.child_table(module))
        for name, child in layer.children.items():
            self._read_child(child, f"{path}.{name}")

    def _problem_of(self, module: nn.Module) -> str | None:
        if modules.is_compiled(module):
            return "torch.compile was applied to it"
        if module is not self.root and modules.has_hooks(module):
            return "a layer inside has a forward hook"
        return self._classes.read(type(module))[1] or self._host.layers.unsupported(module)

    def _note_what_to_watch(self, outer: nn.Module, module: nn.Module) -> None:
        self._classes.read(type(module))  # which watches the class
        about_weights = self._host.layers.weight_attributes(module)
        self.watched[module] = [*modules.TABLES, *about_weights]
        self.containers += modules.tables(module)
        for name in about_weights:
            self.containers += containers_in(getattr(module, name, None))
        if outer is not module:
            self.containers.append(modules.child_table(outer))

    def _read_attribute(self, layer: _Layer, name: str, value: object, path: str) -> str | None:
        """Returns what the key says of it."""
        module, is_positive = layer.module, self._sealed.get((layer.module, name))
        is_sealed = is_positive is not None
        if type(value) in SCALARS and not is_sealed:  # as most are
            layer.attributes[name] = value
            return describe(value)
        if isinstance(value, Substitute) and value.foreign is None:
            return None
        if isinstance(value, Tensor):
            layer.attributes[name] = value
            self.slots.append(Slot(module, name))
            return "tensor"
        if callable(getattr(type(module), name, None)):
            if is_replaced(module, name) and not self.problem:
                self.problem = f"other code replaced {name} of a {type(module).__name__}"
            return None
        if is_plain(value) and not is_sealed:
            layer.attributes[name] = value
            self.containers += mutable_parts(value)
            return describe(value)
        if self._is_helper(value):
            layer.attributes[name] = _Attribute.HELPER
            return self._read_helper(value, f"{path}.{name}")
        layer.attributes[name] = _Attribute.POSITIVE if is_positive else _Attribute.UNGUARDED
        if not layer.is_packed:
            self.unguarded.append(value)
        return "positive" if is_positive else "unguarded"

    def _read_child(self, child: nn.Module | None, path: str) -> None:
        if child is None or child in self._outside:
            self.lines.append(f"{path}: {type(child).__name__}")
        elif self._split and self._host.layers.is_opaque(child):
            label = f"the layer {path.removeprefix('.')}"
            callout = self.callouts.setdefault(child, linear_callout(label, child))
            self.lines.append(f"{path}: {callout.name}, {getattr(child, 'out_features', None)}")
        else:
            self._read(child, path)

    def _is_helper(self, value: object) -> bool:
        """An object of the model's own that it calls, such as an attention processor."""
        own = package_of(type(value).__module__) in self._host.code.packages
        if not (own and callable(value) and hasattr(value, "__dict__")):
            return False
        return all(is_plain(part) or _is_activation(part) for part in vars(value).values())

    def _read_helper(self, helper: object, path: str) -> str:
        class_name, problem = self._classes.read(type(helper))
        self.problem = self.problem or problem
        self.containers += mutable_parts(vars(helper))
        settings = {}
        for name, part in sorted(vars(helper).items()):
            if isinstance(part, nn.Module):
                self._read(part, f"{path}.{name}")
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
        self, outer: nn.Module, weights: Iterator[Weight], uses: list[str] | None, hollow: bool
    ) -> nn.Module:
        layer = self._layers[outer]
        module = layer.module
        if layer.is_packed:
            bias = None if module.bias is None else next(weights)
            return self._packed_twin(module, next(weights), bias)
        attributes = self._host.layers.twin_attributes(module)
        for name, value in layer.attributes.items():
            if isinstance(value, Tensor):
                value = next(weights)
            elif type(value) is _Attribute:
                value = self._twin_attribute(module, name, value, uses)
            elif isinstance(value, list | dict | set):
                value = copy.deepcopy(value)
            attributes[name] = value
        own = {name: next(weights) if has else None for name, has in layer.has_weight.items()}
        if isinstance(own.get("weight"), Packed):
            return self._packed_twin(module, own["weight"], own.get("bias"))
        children = {}
        for name, child in layer.children.items():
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

    def _twin_attribute(
        self, module: nn.Module, name: str, kind: _Attribute, uses: list[str] | None
    ) -> object:
        if uses is None:
            return getattr(module, name)
        if kind is not _Attribute.HELPER:
            seal = Positive if kind is _Attribute.POSITIVE else Sealed
            return seal(f"{type(module).__name__}.{name}", uses)
        helper = getattr(module, name)
        twin = object.__new__(type(helper))  # `copy` would leave a note on its class
        for name, part in vars(helper).items():
            if isinstance(part, nn.Module):
                vars(twin)[name] = self._twin(part, iter(()), uses, hollow=False)
            else:
                vars(twin)[name] = copy.deepcopy(part) if containers_in(part) else part
        return twin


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
