"""Takes Python values apart, describes them for a key, and seals those that no key can hold."""

import enum
import functools
import types
from collections import OrderedDict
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
COLLECTIONS = tuple, list, set, frozenset, dict
#: Other types that are made of parts, and the attributes that hold those.
_FIELDS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
    enum.Enum: ("_name_", "_value_"),
}
#: A value of these types is plain if all its parts and attributes are.
_PLAIN_HOLDERS = *COLLECTIONS, slice, functools.partial, types.FunctionType
_MAX_DEPTH = 12


def parts_of(value: Any) -> list[Any]:
    """What a value is made of, apart from its attributes. No method of a subclass runs for it."""
    if isinstance(value, dict):
        kind: Any = OrderedDict if isinstance(value, OrderedDict) else dict  # it has its own order
        return [part for pair in kind.items(value) for part in pair]
    if isinstance(value, COLLECTIONS):
        return list(value)
    if isinstance(value, types.FunctionType):
        return [value.__defaults__, value.__kwdefaults__, *map(cell_value, value.__closure__ or ())]
    if is_bound_builtin(value):
        return [value.__self__]
    for kind, names in _FIELDS.items():
        if isinstance(value, kind):
            return [getattr(value, name) for name in names]
    return []


def is_made_of_parts(value: object) -> bool:
    return isinstance(value, (*COLLECTIONS, *_FIELDS)) or is_bound_builtin(value)


def is_bound_builtin(value: Any) -> bool:
    """Such as the `get` of one dictionary."""
    if not isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
        return False
    unbound = isinstance(value.__self__, types.ModuleType | type | None)
    return not unbound and not getattr(value, "__module__", None)  # pybind11 binds to a record


def _parts_and_attributes(value: object) -> list[Any]:
    parts = parts_of(value)
    if isinstance(value, types.FunctionType):  # one that calls itself is in its own closure
        parts = [part for part in parts if part is not value]
    return [*parts, own] if (own := getattr(value, "__dict__", None)) else parts


def is_plain(value: object, depth: int = 0) -> bool:
    """Whether `describe` captures all there is to know about `value`."""
    if type(value) in SCALARS or isinstance(value, enum.Enum | type | types.ModuleType):
        return True
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | type | None)
    if not isinstance(value, _PLAIN_HOLDERS) or depth >= _MAX_DEPTH:
        return False
    return all(is_plain(part, depth + 1) for part in _parts_and_attributes(value))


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
    if isinstance(value, types.FunctionType):
        name = f"{value.__module__}.{value.__qualname__}#{code_digest(value.__code__)}"
    if _is_library_function(value):
        parts = [getattr(value, "__wrapped__", None)]
    elif isinstance(value, types.MethodType):
        parts = parts_of(value)
    elif isinstance(value, _PLAIN_HOLDERS):
        parts = _parts_and_attributes(value)
    elif _shows_attributes(value):
        parts = [item for item in getattr(value, "__dict__", {}).items() if is_plain(item[1])]
    else:
        return name
    texts = [describe(part, depth + 1) for part in parts]
    return f"{name}({', '.join(sorted(texts) if isinstance(value, set | frozenset) else texts)})"


def _shows_attributes(value: object) -> bool:
    """Whether an object may hold settings. A library's locks and loggers do not."""
    kind = type(value)
    return package_of(kind.__module__) not in LIBRARIES or kind.__name__.endswith("Namespace")


def _is_library_function(value: Any) -> bool:
    is_function = type(value) is types.FunctionType
    return is_function and package_of(value.__globals__.get("__name__")) in LIBRARIES


def containers_in(value: Any, holders: tuple[type, ...] = COLLECTIONS, depth: int = 0) -> list[Any]:
    """The parts of a nest of `holders` that can be changed in place, the outermost included."""
    # Not `isinstance`, which would count as a use of a sealed value.
    if not issubclass(type(value), holders) or depth >= _MAX_DEPTH or _is_library_function(value):
        return []
    found = [value] if isinstance(value, dict | list | set | types.FunctionType) else []
    for part in _parts_and_attributes(value):
        found += containers_in(part, holders, depth + 1)
    return found


def mutable_parts(value: object) -> list[Any]:
    """What a `Watch` needs to notice any change to a plain value."""
    return [view for part in containers_in(value, _PLAIN_HOLDERS) for view in views_of(part)]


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


class SealedFunction(Sealed):
    """A copy of a function, which has neither the identity nor the attributes of the original."""

    def __init__(self, function: types.FunctionType, uses: list[str]) -> None:
        Sealed.__init__(self, f"the function {function.__name__} itself", uses)
        object.__setattr__(self, "function", function)

    def opened(self) -> Any:
        return object.__getattribute__(self, "function")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return SealedFunction.opened(self)(*args, **kwargs)

    def __bool__(self) -> bool:
        return True


class Positive(Sealed):
    """A sealed integer of which the key says only that it is above 0. So code may ask that."""


def _against_zero(answer: bool) -> Any:
    def compare(number: Positive, other: object = 0) -> bool:
        return answer if type(other) is int and other == 0 else Sealed.refuse(number)

    return compare


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bool"):
    setattr(Positive, f"__{_name}__", _against_zero(_name in ("ne", "gt", "ge", "bool")))
