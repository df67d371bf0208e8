"""Opens the objects in which diffusers hands a block tensors, such as a cache of keys and values.

Compiled code takes a dataclass apart, so each becomes one. A block that writes to it, as in the
step that fills the cache, is refused by its trace and runs on the real object.
"""

import functools
from typing import Any

from ..base.packages import package_of
from ..torchutil.arguments import Arguments


def opened(arguments: Arguments) -> Arguments:
    return tuple(map(_opened, arguments[0])), _opened(arguments[1])


def _opened(value: Any) -> Any:
    kind: type = type(value)
    if kind is dict:
        return {name: _opened(item) for name, item in value.items()}
    if (record := _as_dataclass(kind)) is None:
        return value
    likeness: object = object.__new__(record)
    vars(likeness).update(vars(value))
    return likeness


@functools.cache
def _as_dataclass(kind: type) -> type | None:
    is_simple = kind.__bases__ == (object,) and "__dict__" in vars(kind)
    if package_of(kind.__module__) != "diffusers" or not is_simple:
        return None
    if hasattr(kind, "__dataclass_fields__"):
        return None
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "__dataclass_fields__": {}})
