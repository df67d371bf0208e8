"""Reads symbolic sizes and evaluates their guards, without the slow imports of `symbols`."""

import math
from collections.abc import Sequence
from typing import Any

import torch


class _Names(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        """Torch has a few functions of its own for guards, which are rarely in one."""
        if name.startswith(("IsNonOverlapping", "cast_symbool")):
            from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

            return SYMPY_INTERP[name]
        raise KeyError(name)


def guards_hold(guards: str, sizes: Sequence[int]) -> bool:
    given = {f"t{index}": size for index, size in enumerate(sizes)}
    # Guards come from torch or from a store entry, which is code in any case.
    return bool(eval(guards, {}, _Names(L=given, math=math, torch=torch)))  # noqa: S307


def meaning(size: Any) -> int | str:
    """A number if the trace fixed this size. Else a name that equal sizes share."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else str(expression)
