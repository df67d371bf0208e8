"""Reads a block's structure, and builds twins of it that run on any weights.

A twin is a private copy of a block's modules, without the block's weights.
"""

import copy
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..base.checksum import digest
from ..base.errors import Unsupported
from ..base.override import Substitute, is_replaced
from ..base.packages import package_of
from ..base.watch import AttributeWatch, Watch
from ..host import Host
from ..host.weights import Slot
from ..ops import layer_callouts
from ..ops.callouts import Callout, OpaqueLinear, linear_callout
from ..ops.layer_callouts import Diversion, LayerCallout, ShapeOnly
from ..torchutil import modules, padding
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
from .settings import Drift

CHANGED = "other code changed it in the middle of a step"
_ABSENT = object()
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
    words: frozenset[str]  # in the code of its class, and of those above it
    #: If it is patched or below a patched layer: the callout's name, and its path from that layer.
    callout: tuple[str, str] | None
    attributes: dict[str, object] = field(default_factory=dict)
    has_weight: dict[str, bool] = field(default_factory=dict)
    children: dict[str, nn.Module | None] = field(default_factory=dict)
    entries: Sequence[str] = ()  # the methods that lead to the callout
    hollow: dict[str, Tensor] = field(default_factory=dict)  # for weights that stay with the host


class Structure:
    """All that decides what a module computes, given its weights and arguments.

    Modules in `outside` are left to other owners. Hooks on the root are no problem here,
    because they run around whatever stands in for its `forward`. Attributes in `sealed` stay out
    of the key, so traced code may not use them. With `split`, patched layers and those that only
    the host can run become callouts. With a `drift`, attributes that no code reads may change.
    """

    def __init__(
        self,
        root: nn.Module,
        host: Host,
        classes: Classes,
        outside: Collection[nn.Module] = (),
        sealed: Numbering | None = None,
        split: bool = False,
        drift: Drift | None = None,
    ) -> None:
        self.root, self.drift = root, drift or Drift()
        self.slots: list[Slot] = []  # its weights, in the order that a twin takes them
        self.lines: list[str] = []  # its classes, layers and weights
        self.settings: dict[str, str] = {}  # all other attributes, as `settings` names them
        self.unguarded: list[object] = []  # attribute values that the key does not cover
        self.packages: set[str] = set()
        self.problem: str | None = None  # why it must run as it is
        self.callouts: dict[nn.Module, Callout] = {}
        #: Nothing of ours stands for its code, so that only its layers and methods matter.
        self.runs_as_it_is = False
        #: What a `Watch` and an `AttributeWatch` need to notice that it may have changed.
        self.containers: list[Any] = []
        self.watched: dict[nn.Module, list[str]] = {}
        self._host, self._classes, self._outside = host, classes, outside
        self._sealed, self._split = sealed or {}, split
        self._layers: dict[nn.Module, _Layer] = {}
        self._seen: dict[nn.Module, dict[str, object]] = {}
        self._has_twin = self._has_drifted = False
        #: Hooks of the host's run around whatever stands in for its `forward`.
        self.is_wrapped = split and host.layers.inner_forward(root) is not None
        self._read(root, "", frozenset(), None)
        #: Blocks of one outline share their code, unless it reads a setting in which they differ.
        self.outline = digest("\n".join(self.lines))
        #: Equal for two blocks that compute the same.
        self.key = digest(f"{self.outline} {self.settings}")
        self._container_watch = Watch(self.containers)
        self._attribute_watch = AttributeWatch(self.watched, host.layers.is_bookkeeping)

    @cached_property
    def size(self) -> int:
        """The number of its parameters, those in callouts included."""
        return sum(weight.shape.numel() for weight in self.root.parameters())

    def entrance(self) -> tuple[object, str]:
        """The object and the attribute through which the model comes to the root's own code."""
        inner = self._host.layers.inner_forward(self.root) if self.is_wrapped else None
        return inner or (self.root, "forward")

    def changed(self) -> bool:
        if self._container_watch.changed() or self.drift.matters():
            return True
        return self._attribute_watch.changed() and not self._go_on_without_changes()

    def _go_on_without_changes(self) -> bool:
        """False if an attribute that matters has another value, has come or has gone."""
        layers, changes = self._host.layers, []
        for module, seen in self._seen.items():
            new = (name for name, _ in modules.attributes(module) if name not in seen)
            for name in (*seen, *(name for name in new if not layers.is_bookkeeping(name))):
                if (value := vars(module).get(name, _ABSENT)) is not seen.get(name, _ABSENT):
                    if not self._is_setting(module, name):
                        return False
                    changes.append((module, name, value))
            if modules.is_compiled(module) and self.problem is None:
                return False
        if not (self.problem or self.runs_as_it_is):
            attributes = {f"{layers.twin_class(m).__name__}.{name}" for m, name, _ in changes}
            if self._has_twin or not self.drift.ignore(self.outline, attributes):
                return False
        for module, name, value in changes:
            self._seen[module][name] = value
            if name not in self.watched[module]:
                self.watched[module].append(name)
        self._attribute_watch = AttributeWatch(self.watched, layers.is_bookkeeping)
        self._has_drifted = self._has_drifted or bool(changes)
        return True

    def _is_setting(self, module: nn.Module, name: str) -> bool:
        if name in self._classes.methods(type(module)):  # one more patch leaves it a problem
            return self.problem is not None and is_replaced(module, name)
        is_about_weights = self._host.layers.is_bookkeeping(name) or name in modules.TABLES
        return not is_about_weights and Slot(module, name) not in self.slots

    def _read(
        self, outer: nn.Module, path: str, words: frozenset[str], callout: tuple[str, str] | None
    ) -> None:
        host = self._host.layers
        module, first_slot = host.plain_layer(outer), len(self.slots)
        is_packed = host.is_packed(module) or (callout is not None and host.is_opaque(module))
        words = self._classes.words(type(module), words) if self._split else words
        layer = self._layers[outer] = _Layer(module, is_packed, words, callout)
        self.problem = self.problem or self._problem_of(layer)
        self._note_what_to_watch(outer, module)
        kind = host.twin_class(module)
        class_name, _ = self._classes.read(kind)
        if callout is not None:
            layer.entries = layer_callouts.entries(outer)

        texts, owner = [], f"{path.replace(':', '.')}:{kind.__name__}"
        for name, value in modules.attributes(module):
            if not host.is_bookkeeping(name):
                self.watched[module].append(name)
                if isinstance(value, Tensor) and (name in words or not self._split):
                    layer.attributes[name] = value
                    texts.append(self._read_weight(layer, Slot(module, name)))
                elif (text := self._read_setting(layer, name, value, path)) and not is_packed:
                    self.settings[f"{owner}.{name}"] = text
        own = vars(module)  # without the rest of the bookkeeping, which can hold VRAM
        self._seen[module] = {name: own.get(name, _ABSENT) for name in self.watched[module]}
        for name, weight in modules.weights(module):
            layer.has_weight[name] = weight is not None
            is_none = weight is None
            texts.append(f"{name}=None" if is_none else self._read_weight(layer, Slot(outer, name)))
        if not is_packed:
            self.packages.add(package_of(type(module).__module__))
        elif callout is not None:
            texts, class_name = [], f"shaped {getattr(module, 'out_features', None)}"
        else:  # its format stands for its code and its attributes
            texts = ["weight"] if module.bias is None else ["bias", "weight"]
            self.slots[first_slot:] = [Slot(module, name) for name in texts]
            class_name = f"packed {module.in_features} to {module.out_features}"
        self.lines.append(
            f"{path or '.'}: {class_name} {' '.join(sorted([*texts, *layer.entries]))}"
        )

        layer.children = {} if is_packed and callout else dict(modules.child_table(module))
        for name, child in layer.children.items():
            self._read_child(layer, name, child, f"{path}.{name}")

    def _read_weight(self, layer: _Layer, slot: Slot) -> str:
        """Returns what the outline says of it."""
        if layer.callout is None:
            self.slots.append(slot)
            return f"{slot.name}=tensor"
        if layer.is_packed:
            return ""
        weight = slot.stored()
        if weight.is_meta:  # a hook fetches it, so the layer cannot be checked without that
            self.problem = self.problem or "other code keeps the weights of a layer inside"
        layer.hollow[slot.name] = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        return f"{slot.name}={weight.dtype}{list(weight.shape)}"

    def _problem_of(self, layer: _Layer) -> str | None:
        module = layer.module
        if modules.is_compiled(module):
            return "torch.compile was applied to it"
        if layer.callout is not None and layer.is_packed:  # none of its code is traced
            return None
        if layer.callout is None and module is not self.root and modules.has_hooks(module):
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

    def _read_setting(self, layer: _Layer, name: str, value: object, path: str) -> str | None:
        """Returns what its guard says of it."""
        module, is_positive = layer.module, self._sealed.get((layer.module, name))
        is_sealed = is_positive is not None
        if type(value) in SCALARS and not is_sealed:  # as most are
            layer.attributes[name] = value
            return describe(value)
        if isinstance(value, Substitute) and value.foreign is None:
            return None
        if name in self._classes.methods(type(module)):
            return None if layer.callout else self._read_method(layer, name)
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

    def _read_method(self, layer: _Layer, name: str) -> str | None:
        module = layer.module
        if not is_replaced(module, name) or name in self._excused(module):
            return None
        if name == padding.METHOD and (way := padding.seamless(module)):
            layer.attributes[name] = way
            self.packages |= padding.packages(module)
            return repr(way)
        self.problem = self.problem or f"other code replaced {name} of a {type(module).__name__}"
        return None

    def _read_child(self, parent: _Layer, name: str, child: nn.Module | None, path: str) -> None:
        label = f"layer {path.removeprefix('.')}"
        if child is None or child in self._outside:
            self.lines.append(f"{path}: {type(child).__name__}")
        elif parent.callout is not None:
            callout_name, above = parent.callout
            self._read(child, path, parent.words, (callout_name, f"{above}.{name}".lstrip(".")))
        elif self._split and self._is_patched(child):
            # A cycle would keep the model's weights in VRAM.
            made = LayerCallout.of(f"the patched {label}", child, weakref.proxy(self))
            self._read(child, path, parent.words, (self.callouts.setdefault(child, made).name, ""))
        elif self._split and self._host.layers.is_opaque(child):
            callout = self.callouts.setdefault(child, linear_callout(f"the {label}", child))
            self.lines.append(f"{path}: {callout.name}, {getattr(child, 'out_features', None)}")
        else:
            self._read(child, path, parent.words, None)

    def _is_patched(self, outer: nn.Module) -> bool:
        module = self._host.layers.plain_layer(outer)
        return modules.has_hooks(module) or self._classes.is_overridden(
            module, self._excused(module)
        )

    def only_fetches(self, module: nn.Module) -> bool:
        return "forward" in self._excused(module) and not self._is_patched(module)

    def _excused(self, module: nn.Module) -> Collection[str]:
        """Its replaced methods that are no patch to a region."""
        if module is self.root and self.is_wrapped:
            return ("forward",)
        return self._host.layers.needless_patches(module) if self._split else ()

    def _is_helper(self, value: object) -> bool:
        """An object of the model's own that it calls, such as an attention processor."""
        own = package_of(type(value).__module__) in self._host.code.packages
        if not (own and callable(value) and hasattr(value, "__dict__")):
            return False
        parts = self._host.layers.helper_attributes(value).values()
        return all(is_plain(part) or _is_activation(part) for part in parts)

    def _read_helper(self, helper: object, path: str) -> str:
        class_name, problem = self._classes.read(type(helper))
        self.problem = self.problem or problem
        self.containers += mutable_parts(vars(helper))
        settings = {}
        for name, part in sorted(self._host.layers.helper_attributes(helper).items()):
            if isinstance(part, nn.Module):
                self._read(part, f"{path}.{name}", frozenset(), None)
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
        if uses is None:  # it runs without guards, on all attributes as they were read
            self._has_twin = True
            if self._has_drifted:
                self.drift.is_in_the_way = True
                raise Unsupported(CHANGED)
        return self._twin(self.root, iter(weights), uses, hollow)

    def _twin(
        self, outer: nn.Module, weights: Iterator[Weight], uses: list[str] | None, hollow: bool
    ) -> nn.Module:
        layer = self._layers[outer]
        module = layer.module
        if layer.callout is not None:
            return outer if uses is None else self._diverted_twin(layer, *layer.callout, uses)
        if layer.is_packed:
            bias = None if module.bias is None else next(weights)
            return self._packed_twin(module, next(weights), bias)
        attributes = self._twin_attributes(layer, weights, uses)
        own = {name: next(weights) if has else None for name, has in layer.has_weight.items()}
        if isinstance(own.get("weight"), Packed):
            return self._packed_twin(module, own["weight"], own.get("bias"))
        children = {}
        for name, child in layer.children.items():
            if child in self._outside:
                child = nn.ModuleList() if hollow else child
            elif child in self._layers:
                child = self._twin(child, weights, uses, hollow)
            elif child is not None:
                child = self.opaque_twin(child)
            children[name] = child
        return modules.assemble(self._host.layers.twin_class(module), attributes, own, children)

    def _twin_attributes(
        self, layer: _Layer, weights: Iterator[Weight], uses: list[str] | None
    ) -> dict[str, object]:
        attributes = self._host.layers.twin_attributes(layer.module)
        for name, value in layer.attributes.items():
            if isinstance(value, Tensor):
                value = layer.hollow[name] if layer.callout else next(weights)
            elif type(value) is _Attribute:
                value = self._twin_attribute(layer.module, name, value, uses)
            elif isinstance(value, list | dict | set):
                value = copy.deepcopy(value)
            elif callable(value) and uses is not None:
                value = self._host.layers.traced_attribute(value)
            attributes[name] = value
        return attributes

    def _diverted_twin(self, layer: _Layer, callout: str, path: str, uses: list[str]) -> nn.Module:
        """Traced code may look at it, but each call of it or of a layer below is the callout's."""
        host, module = self._host.layers, layer.module
        if layer.is_packed:
            attributes = host.stand_in_attributes()
            attributes["out_features"] = getattr(module, "out_features", None)
            # A host may go around a layer for some classes of weight, and so around its patch.
            is_usual = type(getattr(module, "weight", None)) in (Tensor, nn.Parameter)
            own = {"weight": None} if is_usual or not self._is_patched(module) else {}
            twin = modules.assemble(ShapeOnly, attributes, own, {})
        else:
            twin = modules.assemble(
                host.twin_class(module),
                self._twin_attributes(layer, iter(()), uses),
                {name: layer.hollow.get(name) for name in layer.has_weight},
                {
                    name: None if child is None else self._twin(child, iter(()), uses, hollow=False)
                    for name, child in layer.children.items()
                },
            )
        vars(twin).update({entry: Diversion(callout, twin, entry, path) for entry in layer.entries})
        return twin

    def opaque_twin(self, layer: nn.Module) -> nn.Module:
        """What stands for one of the layers in `callouts`, outside a trace."""
        if isinstance(self.callouts[layer], LayerCallout):  # an exchange intercepts its calls
            return layer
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
        for name, part in self._host.layers.helper_attributes(helper).items():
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
