"""Names a piece of state by the way that leads to it, which is the same in every process.

A path is "module:step.step". A step is an attribute, the number of a part, `PARTS` or `PRESENT`.
"""

import builtins
import functools
import inspect
import re
import sys
import types
from argparse import Namespace
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from ..base import swaps
from ..base.packages import LIBRARIES, package_of
from ..torchutil import values, vocabulary
from ..torchutil.values import COLLECTIONS
from .allowed import is_constant, is_special, origin

MISSING = Ellipsis, "missing"
#: All parts of a function at once, and which of the names in use an object has.
PARTS, PRESENT = "*", "?"
EVERY = "*"  # among the names in use: the code may read any attribute
_PLAIN_BASES = object, int, float, str, OrderedDict, defaultdict, SimpleNamespace, *COLLECTIONS
_PLAIN_MODULES = "abc", "argparse", "collections.abc", "enum", "typing"
# Python calls special methods without naming them. These take no part in computing a result.
_NO_ARITHMETIC = (
    *("__array__", "__array_wrap__", "__class__", "__deepcopy__", "__delattr__", "__dir__"),
    *("__dlpack__", "__dlpack_device__", "__getstate__", "__init__", "__reduce_ex__"),
    *("__format__", "__hash__", "__repr__", "__setattr__", "__setstate__", "__torch_dispatch__"),
)
_BY_PYTHON = ("__class__", "__mro__", "__wrapped__")


def is_library(value: object) -> bool:
    return package_of(origin(value)[0]) in LIBRARIES


def is_record(value: object) -> bool:
    """Whether all its state is in its attributes and parts, and none in a library's base class."""
    kind = type(value)
    bases = filter(is_library, kind.__mro__)
    plain = all(base in _PLAIN_BASES or base.__module__ in _PLAIN_MODULES for base in bases)
    is_written_in_python = "__slots__" in vars(kind) or kind.__dictoffset__ != 0
    return plain and (is_library(kind) or is_written_in_python)


def join(path: str, step: object) -> str:
    return f"{path}{step}" if path.endswith(":") else f"{path}.{step}"


def in_words(path: str) -> str:
    """Up to the first step that is not a name, and without a root's number."""
    return re.sub(r"#\d+:$|:?\.?[?*]$|\.\d.*", "", re.sub(r"#\d+:(?=\w)", ".", path))


def parse(path: str, roots: Mapping[str, object]) -> tuple[object, list[str]]:
    """`roots` are objects that only this process knows."""
    module, _, steps = path.rpartition(":")
    return roots.get(module, sys.modules.get(module, MISSING)), steps.split(".") if steps else []


def path_of(value: type | types.ModuleType) -> str | None:
    """Of a module, or of a class that can be imported."""
    if isinstance(value, types.ModuleType):
        return f"{value.__name__}:" if sys.modules.get(value.__name__) is value else None
    path = f"{value.__module__}:{value.__qualname__}"
    start, steps = parse(path, {})
    return path if functools.reduce(take, steps, start) is value else None


def take(owner: Any, step: str) -> Any:
    """One step. No code of the model's runs for it, so a property gives itself."""
    if step == PARTS:
        return tuple(parts_of(owner))
    if step.isdigit():
        return next(iter(parts_of(owner)[int(step) :]), MISSING)
    if is_asked_directly(owner, step):
        return swaps.original(getattr(owner, step, MISSING))
    value = inspect.getattr_static(owner, step, MISSING)
    is_slot = isinstance(value, types.MemberDescriptorType) and not isinstance(owner, type)
    return getattr(owner, step, MISSING) if is_slot else value


def is_asked_directly(owner: object, step: str) -> bool:
    """Whether `getattr` is safe for it, since only Python's or a library's code would run."""
    if isinstance(owner, type):
        return step in _BY_PYTHON or step in getattr(owner, "_member_map_", ())
    return step in _BY_PYTHON or isinstance(owner, types.ModuleType) or is_library(type(owner))


def holders(owner: object) -> list[object]:
    """The objects whose tables an attribute is looked for in."""
    bases = owner.__mro__ if isinstance(owner, type) else (owner, *type(owner).__mro__)
    return [base for base in bases if base is not object and hasattr(base, "__dict__")]


def home_of_global(module: types.ModuleType, name: str) -> object:
    return module if name in vars(module) or name not in vars(builtins) else builtins


def parts_of(value: object) -> list[Any]:
    """In an order that is the same in every process, since a path numbers them."""
    parts = values.parts_of(value)
    if isinstance(value, set | frozenset):
        parts.sort(key=lambda part: outline(part, "", {}))
    return parts


def outline(value: Any, path: str, seen: dict[int, tuple[str, object]]) -> str:
    """Text that changes with a value and its parts, but not with attributes or a function's parts.

    An object that was `seen` is named by where that was, since code can tell two apart with `is`.
    """
    if is_constant(value):
        return repr(value)
    if isinstance(value, types.ModuleType):
        return f"module {value.__name__}"
    if id(value) in seen:
        return f"as {seen[id(value)][0]}"
    if not isinstance(value, tuple):
        seen[id(value)] = f"{path} {len(seen)}", value
    name = ".".join(origin(value))
    if isinstance(value, types.FunctionType):
        return f"{name} {values.code_digest(value.__code__)}"
    if name.startswith(vocabulary.REGISTERED):
        return str(value)
    return f"{name}({', '.join(outline(part, path, seen) for part in parts_of(value))})"


def attribute_names(owner: object) -> set[str]:
    """Those that it has itself, and not from its class."""
    names = set(getattr(owner, "__dict__", ()))
    if not isinstance(owner, type) and not is_library(type(owner)):
        members = (item for base in type(owner).__mro__[:-1] for item in vars(base).items())
        names |= {name for name, member in members if type(member) is types.MemberDescriptorType}
    return {name for name in names if type(name) is str}


def in_use(owner: object, names: Collection[str]) -> list[str]:
    return sorted(name for name in attribute_names(owner) if is_in_use(owner, name, names))


def is_in_use(owner: object, name: str, names: Collection[str]) -> bool:
    """Whether code with these `names` can get that attribute from it. Operators need no name."""
    if is_special(name):
        acts = name not in _NO_ARITHMETIC or (name in names and name != "__class__")
        return acts and callable(inspect.getattr_static(owner, name, None))
    if name in names or type(owner) in (SimpleNamespace, Namespace):  # Python compares them all
        return True
    is_torchs = isinstance(owner, type) and is_library(owner)
    return EVERY in names and not is_torchs and not name.startswith("_abc_")
