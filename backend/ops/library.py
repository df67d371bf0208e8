"""Defines the operators that compiled code calls, and hands them what a graph cannot carry."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch

_Value = TypeVar("_Value")
_library = torch.library.Library("warmstart", "FRAGMENT")


def define(schema: str, run: Callable[..., Any], like: Callable[..., Any] | None = None) -> Any:
    """`like` gives an empty result with the same strides, if `run` cannot take fake tensors."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warmstart::{name}", like or run, lib=_library)
    return getattr(torch.ops.warmstart, name).default


class Holding(Generic[_Value]):
    """Sets a context variable for a `with` block. As a generator it would take twice as long."""

    def __init__(self, variable: ContextVar[_Value], value: _Value) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *_: object) -> None:
        self._variable.reset(self._token)
