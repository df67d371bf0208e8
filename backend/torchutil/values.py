"""Turns Python values into text that is the same in every process, or seals them off."""

import enum
import functools
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from ..base.checksum import digest
from ..base.errors import Unsupported
from ..base.packages import LIBRARIES, package_of
from ..base.watch import views_of

SCALARS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, type(Ellipsis), range}
    | {torch.dtype, torch.device, torch.memory_format, torch.layout, torch.Size}
)
_MAX_DEPTH = 12


def is_plain(value: object, depth: int = 0) -> bool:
    """Whether `describe` captures all there is to know about `value`."""
    if type(value) in SCALARS or isinstance(value, enum.Enum | type | types.ModuleType):
        return True
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | type | None)
    parts = _parts(value)
    return parts is not None and depth < _MAX_DEPTH and all(is_plain(p, depth + 1) for p in parts)


def describe(value: object, depth: int = 0) -> str:
    """Text that changes when `value` does. Of other objects it shows the plain attributes.

    It is stored and shared, so strings, which may be secrets, appear only as digests.
    """
    if isinstance(value, str | bytes) and not isinstance(value, enum.Enum):
        return f"text#{digest(repr(value))[:12]}"
    if type(value) in SCALARS:
        return repr(value)
    if isinstance(value, enum.Enum):
        return f"{describe(type(value))}.{value.name}({describe(value.value, depth + 1)})"
    if isinstance(value, types.ModuleType):
        return f"module {value.__name__}"
    if isinstance(value, type | types.BuiltinFunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    name = type(value).__qualname__
    if depth >= _MAX_DEPTH:
        return name
    parts = _parts(value)
    if isinstance(value, types.FunctionType):
        name = f"{value.__module__}.{value.__qualname__}#{code_digest(value.__code__)}"
        if package_of(value.__globals__.get("__name__")) in LIBRARIES:
            parts = [getattr(value, "__wrapped__", None)]
    elif isinstance(value, types.MethodType):
        parts = [value.__func__, value.__self__]
    elif parts is None:
        if not _shows_attributes(value):
            return name
        parts = [item for item in getattr(value, "__dict__", {}).items() if is_plain(item[1])]
    texts = [describe(part, depth + 1) for part in parts or ()]
    return f"{name}({', '.join(sorted(texts) if isinstance(value, set | frozenset) else texts)})"


def _shows_attributes(value: object) -> bool:
    """Whether an object may hold settings. A library's locks and loggers do not."""
    kind = type(value)
    return package_of(kind.__module__) not in LIBRARIES or kind.__name__.endswith("Namespace")


def mutable_parts(value: object, depth: int = 0) -> list[Any]:
    """Collections through which a plain value can be changed in place, for a `Watch`."""
    if type(value) in SCALARS or depth >= _MAX_DEPTH:
        return []
    own = views_of(value) if isinstance(value, dict | list | set) else []
    if isinstance(value, types.FunctionType):
        if package_of(value.__globals__.get("__name__")) in LIBRARIES:
            return []
        own.append(Insides(value))
    return own + [inner for part in _parts(value) or () for inner in mutable_parts(part, depth + 1)]


class Insides:
    """What can be assigned in a function, as a collection."""

    def __init__(self, function: types.FunctionType) -> None:
        self._owners, self._names = zip(*self.places(function), strict=True)

    @staticmethod
    def places(function: types.FunctionType) -> list[tuple[object, str]]:
        own = [(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        return [*own, *((cell, "cell_contents") for cell in cells)]

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[object]:
        return map(getattr, self._owners, self._names)


def _parts(value: Any) -> list[Any] | None:
    """What a container or a function is made of, with its attributes. None for any other object."""
    parts = _contents(value)
    own = getattr(value, "__dict__", None) if parts is not None else None
    return [*parts, own] if parts is not None and own else parts


def _contents(value: Any) -> list[Any] | None:
    if isinstance(value, tuple | list | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        cells = [cell_value(cell) for cell in value.__closure__ or ()]
        return [value.__defaults__, value.__kwdefaults__, *(c for c in cells if c is not value)]
    return None


def cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


@functools.lru_cache(maxsize=4096)
def code_digest(code: types.CodeType) -> str:
    constants = [
        code_digest(c) if isinstance(c, types.CodeType) else describe(c) for c in code.co_consts
    ]
    return digest(repr((code.co_code, constants, code.co_names)))[:12]


class Sealed:
    """Stands in for a value that no guard covers. Passing it on is fine; using it is refused."""

    def __init__(self, name: str, uses: list[str]) -> None:
        # Uses are also written down, because the traced code may swallow the exception.
        object.__setattr__(self, "state", (name, uses))

    def refuse(self, *_: object, **__: object) -> NoReturn:
        name, uses = object.__getattribute__(self, "state")
        uses.append(f"the code reads {name}, which can change unnoticed")
        raise Unsupported(uses[-1])


_OPERATORS = "add sub mul truediv floordiv mod pow and or xor matmul".split()  # noqa: SIM905
for _name in (
    *_OPERATORS,
    *(f"r{name}" for name in _OPERATORS),
    *("getattribute", "setattr", "call", "bool", "len", "iter", "contains", "getitem", "setitem"),
    *("eq", "ne", "lt", "le", "gt", "ge", "hash", "int", "float", "index", "neg", "str", "format"),
    *("repr", "delattr", "abs", "round", "reversed", "next", "enter"),
):
    setattr(Sealed, f"__{_name}__", Sealed.refuse)


class Positive(Sealed):
    """A sealed integer of which the key says only that it is above 0. So code may ask that."""


def _against_zero(answer: bool) -> Any:
    def compare(number: Positive, other: object = 0) -> bool:
        return answer if type(other) is int and other == 0 else Sealed.refuse(number)

    return compare


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bool"):
    setattr(Positive, f"__{_name}__", _against_zero(_name in ("ne", "gt", "ge", "bool")))
