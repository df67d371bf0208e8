"""Says which parts of Python, torch and numpy a block may use. All others may hide state.

A function belongs here if it computes from nothing but its arguments and what every key holds.
Torch's are listed in `torchutil.vocabulary`.
"""

import builtins
import logging
import numbers
import re
import types
from enum import Enum, auto
from typing import Any

import torch

from ..torchutil import vocabulary
from ..torchutil.values import SCALARS


class Use(Enum):
    PURE = auto()  # its result follows from its arguments, or from what every key holds
    REFLECTS = auto()  # so does this one's, but it may read any attribute of those
    REFUSED = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOGGING = _names("debug error info warning warning_once")
_PURE_MODULES = _names(vocabulary.MODULES) | _names("""
    abc cmath collections collections.abc contextlib enum fractions _functools functools itertools
    math numbers _operator operator typing typing_extensions _warnings warnings
""")
_PURE_NAMES = {
    "builtins": _names("""
        abs all any bool bytes callable chr complex dict divmod enumerate filter float frozenset
        int isinstance issubclass iter len list map max min next object ord pow print range repr
        reversed round set slice sorted str sum super tuple type zip
    """),
    "inspect": _names("isclass isfunction signature"),
    "logging": _LOGGING,
    "numpy": _names("arange array float32 float64 ndarray"),
    "types": _names("SimpleNamespace"),
    **{module: _names(text) for module, text in vocabulary.NAMES.items()},
}
_STATELESS = frozenset(vocabulary.REGISTERED) | _names("""
    builtins.NotImplementedType builtins.classmethod_descriptor builtins.wrapper_descriptor
    collections._tuplegetter _collections._tuplegetter numpy._ArrayFunctionDispatcher numpy.ufunc
    operator.itemgetter types.GenericAlias types.UnionType typing
""")
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType
_REFLECTING = _names("""
    builtins.dir builtins.getattr builtins.hasattr builtins.vars copy.copy copy.deepcopy
    dataclasses.asdict dataclasses.astuple dataclasses.fields dataclasses.is_dataclass
    dataclasses.replace operator.attrgetter operator.methodcaller
""")
_PURE_SPECIALS = _names("""
    __call__ __class__ __contains__ __enter__ __exit__ __getitem__ __init__ __iter__ __len__
    __module__ __name__ __new__ __post_init__ __qualname__ __setattr__ __setitem__ __version__
""")
_REFLECTING_ATTRIBUTES = _names("__dict__ __getattr__ __getattribute__ format format_map")


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_log_call(owner: object, name: str) -> bool:
    """Compiled code leaves it out, which changes no result."""
    return isinstance(owner, logging.Logger) and name in _LOGGING


def use_of_attribute(name: str) -> Use:
    """Python's own attributes lead from any object to every other."""
    if name in _REFLECTING_ATTRIBUTES:
        return Use.REFLECTS
    return Use.REFUSED if is_special(name) and name not in _PURE_SPECIALS else Use.PURE


def use_of(value: Any) -> Use:
    """Of a library's function, class or object."""
    module, name = origin(value)
    if f"{module}.{name}" in _REFLECTING:
        return Use.REFLECTS
    is_class = isinstance(value, type)
    pure = (
        module in _PURE_MODULES
        or name in _PURE_NAMES.get(module, ())
        or name.startswith(vocabulary.BUILT_IN)
        or module.startswith("torch.nn.modules.")
        or (is_class and (module == "torch" or issubclass(value, BaseException)))
        or (module == "builtins" and not is_class and _is_method_of_pure_type(name))
    )
    if not (is_class or isinstance(value, _FUNCTIONS)):  # an object, such as a cache or an iterator
        pure = module in _STATELESS or f"{module}.{name}" in _STATELESS
    return Use.PURE if pure else Use.REFUSED


def _is_method_of_pure_type(name: str) -> bool:
    owner, _, method = name.partition(".")
    usual = owner in _PURE_NAMES["builtins"] and isinstance(getattr(builtins, owner), type)
    return usual and bool(method) and use_of_attribute(method) is Use.PURE


def origin(value: Any) -> tuple[str, str]:
    """The module and the name of a function or a class, or else of the value's class."""
    if isinstance(value, types.FunctionType):  # a wrapper may have borrowed its `__module__`
        return value.__globals__.get("__name__") or "builtins", value.__qualname__
    if isinstance(value, types.BuiltinFunctionType | types.MethodDescriptorType):
        owner = getattr(value, "__objclass__", None) or value.__self__  # type: ignore[union-attr]
        return getattr(value, "__module__", None) or origin(owner)[0], value.__qualname__
    kind = value if isinstance(value, type) else type(value)
    return str(kind.__module__), kind.__qualname__


def is_constant(value: Any) -> bool:
    """Whether it cannot change, and its `repr` tells it from others."""
    kind = type(value)
    if kind in SCALARS or issubclass(kind, re.Pattern | torch.finfo | torch.iinfo):
        return True
    if kind is torch.Tensor:  # an empty one, as some default arguments are
        return 0 in value.shape
    if issubclass(kind, Enum):  # whose members may have attributes
        return False
    return issubclass(kind, str | numbers.Number) or hasattr(kind, "__entries")  # a C++ enum
