"""Launches our Triton kernels cheaply, and in a way that a CUDA graph can capture."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .binaries import kept_in


def power_of_two(size: int) -> int:
    """The smallest that holds `size`."""
    return 1 << (size - 1).bit_length()


def ceil_div(size: int, tile: int) -> int:
    """The tiles that cover `size`."""
    return -(-size // tile)


def dense_rows(x: Tensor) -> Tensor:
    """For a kernel that takes the strides of all dimensions but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


class Launcher:
    """Keeps each compiled form of a kernel, and passes it plain addresses.

    Under cudaMallocAsync a tensor allocated in a capture is not mapped yet, and Triton's own
    launch rejects it. Kernels must list in `do_not_specialize` every integer that follows the
    image size, so that a new size compiles nothing.
    """

    def __init__(self, cache: Path | None = None) -> None:
        self._cache = cache
        self._compiled: dict[Hashable, Any] = {}
        self._special: dict[Hashable, list[int]] = {}  # the arguments whose values pick a form
        self._met: set[Hashable] = set()

    def is_new(self, *kind: Hashable) -> bool:
        """True once. A kernel whose form follows the size then builds all its forms at once."""
        new = kind not in self._met
        self._met.add(kind)
        return new

    def __call__(
        self,
        kernel: Any,
        grid: tuple[int, int, int],
        *args: Any,
        warps: int = 4,
        stages: int = 3,
        **constants: Any,
    ) -> None:
        """`constants` are the kernel's last parameters, in their order."""
        if not args[0].is_cuda:  # Triton's interpreter
            kernel[grid](*args, **constants)
            return
        values = [arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]
        described = tuple(arg.base.dtype for arg in args if isinstance(arg, TensorDescriptor))
        if (special := self._special.get((kernel.fn, described))) is None:
            plain = [i for i, value in enumerate(values) if type(value) is int]
            special = [i for i in plain if not kernel.params[i].do_not_specialize]
            self._special[kernel.fn, described] = special
        # What Triton tells apart: a pointer's type or an integer's width, alignment, and ones.
        traits = [
            (
                getattr(args[i], "dtype", None) or args[i] < 2**31,
                values[i] % 16 == 0,
                values[i] == 1,
            )
            for i in special
        ]
        key = (kernel.fn, args[0].device, warps, stages, described, *traits, *constants.values())
        compiled = self._compiled.get(key)
        if compiled is None:
            with kept_in(self._cache):
                compiled = kernel.warmup(
                    *args, grid=grid, num_warps=warps, num_stages=stages, **constants
                )
                compiled[grid]  # loads the binary and builds its launcher
            self._compiled[key] = compiled
        compiled[grid](*values, *constants.values())
