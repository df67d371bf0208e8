"""Symbolic sizes and fake tensors, and the guards that a trace or a compile puts on the sizes."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode

from ..torchutil.arguments import dense_strides
from .tracing.make_fx import FakeMode, record

# Sympy would import it in the middle of a trace, where nothing can pause.
importlib.import_module("sympy.physics.units")


class Symbols:
    def __init__(self, *, in_worker: bool = False) -> None:
        """A worker has no other threads to spare, and Inductor knows only torch's own mode."""
        # Duck sizing would make one symbol of a height and a width that happen to be equal.
        self._shapes = ShapeEnv(
            duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        kind = FakeTensorMode if in_worker else FakeMode
        self.mode = kind(shape_env=self._shapes, allow_non_fake_inputs=False)
        self.sizes: list[Any] = []

    def size(self, example: int) -> Any:
        """A new symbol for any size above 1."""
        source = LocalSource(f"size{len(self.sizes)}")
        symbol = self._shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
        self.sizes.append(self._shapes.create_symintnode(symbol, hint=example, source=source))
        return self.sizes[-1]

    def tensor(
        self, sizes: Sequence[Any], order: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        with self.mode:
            return torch.empty_strided(
                sizes, dense_strides(sizes, order), dtype=dtype, device=device
            )

    def trace(
        self, function: Callable[..., Any], inputs: Sequence[Any], decompositions: Any = None
    ) -> torch.fx.GraphModule:
        def traced(*given: Any) -> Any:
            with _FixingDivisors():
                return function(*given)

        return record(traced, inputs, self.mode, decompositions or {})

    def guards(self) -> str:
        """A Python expression that is true for the sizes that the work so far is valid for."""
        if not self.sizes:
            return "True"
        return self._shapes.produce_guards_expression(self.sizes, ignore_static=False) or "True"


class _FixingDivisors(TorchFunctionMode):
    """Fixes a size by which a reshape divides a fixed width, such as a count of heads.

    Left a symbol, it would make each later step of the trace slow, and the kernels too.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.view, Tensor.reshape, torch.reshape) and len(args) > 1:
            shape = args[1] if isinstance(args[1], tuple | list) else args[1:]
            symbolic = [size for size in shape if isinstance(size, torch.SymInt)]
            if symbolic and any(type(size) is int and size == -1 for size in shape):
                whole = math.prod(s.node.expr for s in args[0].shape if isinstance(s, torch.SymInt))
                inferred: Any = whole / math.prod(size.node.expr for size in symbolic)
                above, below = inferred.as_numer_denom()
                for size in symbolic:
                    if above.is_number and size.node.expr in below.free_symbols:
                        int(size)  # which adds the guard
        return func(*args, **(kwargs or {}))
