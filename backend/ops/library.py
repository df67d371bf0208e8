"""Defines the operators that compiled code calls, and hands them what a graph cannot carry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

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


@contextmanager
def holding(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
