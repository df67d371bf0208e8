"""Prepares a function that a model hands to a block, as Qwen-Image 2.1 does with its attention.

One of the model's own that holds only values is traced with the block, and its tensors, such as
cached keys, are inputs. Any other attention function, such as one that fills a cache, is a callout.
"""

import sys
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from types import FunctionType
from typing import Any

import comfy.ldm.modules.attention as host_attention
from torch import Tensor, nn

from warmstart.base.errors import Unsupported
from warmstart.base.packages import package_of
from warmstart.ops.attention import redirected
from warmstart.ops.callouts import Callout, Exchange, Results
from warmstart.torchutil.arguments import Closure, Deferred, Hidden
from warmstart.torchutil.values import SCALARS, parts_of

from . import attention
from .split_patches import Options

_NAME = "the attention function that it is handed"
_DEEPEST = 6  # a function can hold itself


class _HoldsState(Exception):
    """It holds something that it may change, or that no guard covers."""


class Handed:
    """For one call of one block."""

    def __init__(
        self,
        block: nn.Module,
        packages: Collection[str],
        is_options: Callable[[object], bool],
        prepare: Callable[[Options], Deferred],
    ) -> None:
        self._block, self._is_options, self._prepare = block, is_options, prepare
        self._packages = {*packages, package_of(type(block).__module__)}

    def taken(self, function: FunctionType, exchange: Exchange) -> object:
        """One that is left as it is can only be passed on."""
        with suppress(_HoldsState):
            return self._opened(function, 0)
        if function.__code__.co_varnames[:3] == ("q", "k", "v"):
            return self._called_out(function, exchange)
        return function

    def _opened(self, value: Any, depth: int) -> object:
        if type(value) in SCALARS or isinstance(value, Tensor):
            return value
        if self._is_options(value):
            return self._prepare(value)
        if type(value) is tuple:
            return tuple(self._opened(part, depth) for part in value)
        if type(value) is not FunctionType or depth == _DEEPEST or not self._is_own(value):
            raise _HoldsState
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # one is not assigned yet
            raise _HoldsState from None
        defaults, *cells = (self._opened(part, depth + 1) for part in (value.__defaults__, *cells))
        named = {n: self._opened(it, depth + 1) for n, it in (value.__kwdefaults__ or {}).items()}
        return Closure(value, [defaults, named, *cells])

    def _is_own(self, function: FunctionType) -> bool:
        name = function.__globals__.get("__name__", "")
        is_at_home = getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
        return is_at_home and package_of(name) in self._packages

    def _called_out(self, function: FunctionType, exchange: Exchange) -> Hidden:
        """A part of the block that it is given travels by the name of its class."""
        block = self._block
        counts = Counter(type(module).__name__ for module in block.modules())
        is_plain = self._is_own(function) and not attention.is_approximate()
        held = (part for part in parts_of(function) if self._is_options(part))
        is_exact = is_plain and not any(attention.OVERRIDE in options for options in held)

        def run(args: Any, named: Options, parts: dict[str, str]) -> Results:
            modules = {type(module).__name__: module for module in block.modules()}
            with redirected() if is_exact else nullcontext():
                return (function(*args, **named, **{n: modules[it] for n, it in parts.items()}),)

        def stand_in(*args: Any, **given: Any) -> Any:
            parts = {n: type(it).__name__ for n, it in given.items() if isinstance(it, nn.Module)}
            named = {name: value for name, value in given.items() if name not in parts}
            has_table = any(type(it) in (dict, list) for it in (*args, *named.values()))
            if len(args) < 4 or has_table or any(counts[kind] != 1 for kind in parts.values()):
                raise Unsupported(f"it gives {_NAME} unusual arguments")
            return callout(args, named, parts)[0]

        callout = exchange.add(Callout(_NAME, run, _like))
        return Hidden(_NAME, stand_in, stand_in)


def _like(args: Any, *_: object) -> Results:
    """Its heads are in the third dimension, or merged with the last."""
    return (host_attention.attention_pytorch(*(x.flatten(2) for x in args[:3]), args[3]),)
