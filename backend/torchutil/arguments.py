"""Splits a call into what compiled code takes as input and what it has baked in."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import Enum
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.errors import Unsupported
from ..base.packages import LIBRARIES, package_of
from .values import SCALARS, Sealed, SealedFunction, code_digest, describe

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
#: A node's kind, then its contents. Kinds are strings, since manifests hold templates as JSON.
Template = tuple[Any, ...]
Form = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]  # the second are strides
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "Size": torch.Size}
_SEQUENCE_NAMES = {kind: name for name, kind in _SEQUENCES.items()}
_PLAIN = (Tensor, torch.nn.Parameter)
_ONLY_TEXT = frozenset({str})


class Hidden(NamedTuple):
    """An argument that stays out of the signature, so traced code must not use it.

    Traced code gets `stand_in` in its place, if the host knows one that means the same.
    """

    name: str
    value: object
    stand_in: object = None


class Deferred(NamedTuple):
    """A nest without tensors that is made only when needed. Equal keys give equal templates."""

    key: Hashable
    make: Callable[[], object]


class Closure(NamedTuple):
    """A function among the arguments, taken apart so that what it holds counts as arguments too.

    Traced code may call it, and do nothing else with it.
    """

    function: FunctionType
    held: list[object]  # its defaults by position and by name, and then what its cells hold


class Layout(NamedTuple):
    """All about a tensor that selects compiled code, apart from sizes above 1."""

    dtype: torch.dtype
    device: torch.device
    small_sizes: tuple[int, ...]  # 0, 1, or 2 for "more"
    order: tuple[int, ...]  # dimensions from outermost to innermost in memory


class Call:
    """A nest of arguments as a hashable template plus the leaves that may vary."""

    def __init__(self, nest: object, *, symbolic_ints: bool = False, quick: bool = False) -> None:
        """With `quick`, what is `Deferred` stays unmade, so the template serves only as a key."""
        self.tensors: list[Tensor] = []
        self.ints: list[int] = []
        self.hidden: list[Hidden] = []
        self._symbolic_ints, self._quick = symbolic_ints, quick
        self.template = self._flatten(nest)

    def _flatten(self, value: Any) -> Template:
        kind = type(value)
        if kind is int and self._symbolic_ints and value > 1:
            self.ints.append(value)
            return ("int",)
        if kind in _SEQUENCE_NAMES:
            return (_SEQUENCE_NAMES[kind], tuple(map(self._flatten, value)))
        if kind in SCALARS or issubclass(kind, Enum):
            return ("constant", value, repr(value))  # the text tells 1, 1.0 and True apart
        if kind is dict and _ONLY_TEXT.issuperset(map(type, value)):
            return ("dict", tuple(zip(value, map(self._flatten, value.values()), strict=True)))
        if issubclass(kind, Tensor):
            for index, seen in enumerate(self.tensors):
                if seen is value:
                    return ("tensor", index)
            self.tensors.append(value)
            return ("tensor", len(self.tensors) - 1)
        if kind is Deferred:
            return ("deferred", value.key) if self._quick else self._flatten(value.make())
        if kind is Hidden:
            self.hidden.append(value)
            return ("hidden", value.name)
        if kind is Closure:
            home = sys.modules[value.function.__globals__["__name__"]]
            return ("closure", home, value.function.__code__, self._flatten(value.held))
        if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):
            return ("dataclass", kind, self._flatten(vars(value)))
        if fields := _slots(kind):
            # Its methods are the block's code, so replacing one makes another signature.
            methods = tuple(item for item in vars(kind).values() if type(item) is FunctionType)
            given = {name: getattr(value, name) for name in fields if hasattr(value, name)}
            return ("record", kind, self._flatten(given), methods)
        return self._flatten(Hidden(f"an argument of type {kind.__name__}", value))

    def with_tensors(self, tensors: list[Tensor]) -> "Call":
        other = object.__new__(Call)  # `copy.copy` takes as long as reading the call did
        vars(other).update(vars(self), tensors=tensors)
        return other

    def rebuild(self) -> Any:
        """The nest again, in fresh containers."""
        return fill(self.template, self.tensors, self.ints, [h.value for h in self.hidden])

    def rebuild_sealed(
        self, tensors: Sequence[Tensor], ints: Iterable[Any], uses: list[str]
    ) -> Any:
        """The call as traced code sees it. Each use of a hidden value is added to `uses`."""
        seals = [Sealed(h.name, uses) if h.stand_in is None else h.stand_in for h in self.hidden]
        return fill(self.template, tensors, ints, seals, uses)

    def is_like(self, other: "Call") -> bool:
        """Whether both hold the very same leaves, in the same places."""
        own, others = ([*c.tensors, *(h.value for h in c.hidden)] for c in (self, other))
        return self.template == other.template and all(map(operator.is_, own, others))

    def sizes(self) -> tuple[int, ...]:
        """The numbers that compiled code treats as symbols, in the order that guards use."""
        return (*self.ints, *[size for t in self.tensors for size in t.shape if size > 1])


def in_words(node: Template) -> str:
    """A template as text that is the same in every process."""
    kind, *rest = node
    if kind == "dict":
        return "{" + ", ".join(f"{key}: {in_words(item)}" for key, item in rest[0]) + "}"
    if kind in _SEQUENCES:
        return f"{kind}({', '.join(map(in_words, rest[0]))})"
    if kind in ("dataclass", "record"):
        return " ".join([describe(rest[0]), in_words(rest[1]), *map(describe, rest[2:])])
    if kind == "closure":
        home, code, held = rest
        names = " ".join((*code.co_varnames, *code.co_freevars))
        return f"{home.__name__}.{code.co_name}#{code_digest(code)}({names}) {in_words(held)}"
    return describe(rest[0]) if kind == "constant" else " ".join(map(str, node))


def _slots(kind: type) -> Sequence[str]:
    """The fields of a class that can have no others, unless it is a library's."""
    members = vars(kind)
    closed = "__slots__" in members and "__dict__" not in members and kind.__bases__ == (object,)
    if not closed or package_of(kind.__module__) in LIBRARIES:
        return ()
    return [name for name, member in members.items() if type(member) is MemberDescriptorType]


def fill(
    template: Template,
    tensors: Sequence[Tensor],
    ints: Iterable[Any] = (),
    hidden: Iterable[object] = (),
    uses: list[str] | None = None,
) -> Any:
    """With `uses`, closures are sealed, and note there any use but a call."""
    return _fill(template, tensors, {"int": iter(ints), "hidden": iter(hidden)}, uses)


def _fill(
    node: Template,
    tensors: Sequence[Tensor],
    leaves: dict[str, Iterator[Any]],
    uses: list[str] | None,
) -> Any:
    kind = node[0]
    if kind == "tensor":
        return tensors[node[1]]
    if kind == "constant":
        return node[1]
    if kind in leaves:
        return next(leaves[kind])
    if kind == "dict":
        return {key: _fill(item, tensors, leaves, uses) for key, item in node[1]}
    if kind == "dataclass":
        instance = object.__new__(node[1])
        vars(instance).update(_fill(node[2], tensors, leaves, uses))
        return instance
    if kind == "record":
        instance = object.__new__(node[1])
        for name, value in _fill(node[2], tensors, leaves, uses).items():
            object.__setattr__(instance, name, value)  # it may be frozen
        return instance
    if kind == "closure":
        defaults, named, *cells = _fill(node[3], tensors, leaves, uses)
        made = FunctionType(node[2], node[1].__dict__, None, defaults, tuple(map(CellType, cells)))
        made.__kwdefaults__ = named
        return made if uses is None else SealedFunction(made, uses)
    return _SEQUENCES[kind]([_fill(item, tensors, leaves, uses) for item in node[1]])


def dense_strides(sizes: Sequence[Any], order: Sequence[int]) -> list[Any]:
    strides: list[Any] = [1] * len(sizes)
    step: Any = 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * sizes[dim]
    return strides


def form_of_tensor(tensor: Tensor) -> Form:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def is_dense(tensor: Tensor) -> bool:
    """Whether it has neither gaps nor overlaps, in whatever order."""
    return tensor.is_contiguous() or tensor.permute(_by_stride(tensor)).is_contiguous()


def _by_stride(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))


def require_plain(tensor: Tensor) -> None:
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
        raise Unsupported(f"it is given a {type(tensor).__name__}, not a plain dense tensor")


def densify(tensor: Tensor) -> tuple[Tensor, Layout]:
    """`tensor` with the strides that its layout implies, copied if it has gaps or overlaps.

    So are tokens whose channels are not innermost, as a patch embedding leaves them. A model's
    first block would otherwise need code of its own, and slow code at that.
    """
    require_plain(tensor)
    order = None
    if not tensor.is_contiguous():
        by_stride = _by_stride(tensor)
        scattered = tensor.ndim == 3 and by_stride[-1] != 2 and tensor.shape[2] > 1
        if not scattered and tensor.permute(by_stride).is_contiguous():
            order = by_stride
        else:
            tensor = tensor.contiguous()
    layout, strides = _dense_form(tensor.dtype, tensor.device, tensor.shape, order)
    if 1 in layout.small_sizes and strides != tensor.stride():  # such a size has any stride
        tensor = tensor.as_strided(tensor.shape, strides)
    return tensor, layout


@functools.lru_cache(maxsize=1024)  # every block asks this in every step
def _dense_form(
    dtype: torch.dtype, device: torch.device, shape: torch.Size, order: tuple[int, ...] | None
) -> tuple[Layout, tuple[int, ...]]:
    order = order or tuple(range(len(shape)))
    small_sizes = tuple(min(size, 2) for size in shape)
    return Layout(dtype, device, small_sizes, order), tuple(dense_strides(shape, order))
