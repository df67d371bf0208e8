"""Works out which form of a kernel a call needs, and launches that."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torchutil import devices
from .binaries import Form
from .driver import Function, Tiled

_TYPES = {
    torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv", torch.int8: "i8", torch.uint8: "u8", torch.int16: "i16",
    torch.int32: "i32", torch.int64: "i64",
}  # fmt: skip
#: By whether the address or the number is a multiple of 16.
_POINTERS = {dtype: (f"*{name}", f"*{name}:16") for dtype, name in _TYPES.items()}
_NARROW, _WIDE = ("i32", "i32:16"), ("i64", "i64:16")


def power_of_two(size: int) -> int:
    """The smallest that holds `size`."""
    return 1 << (size - 1).bit_length()


def ceil_div(size: int, tile: int) -> int:
    """The tiles that cover `size`."""
    return -(-size // tile)


def dense_rows(x: Tensor) -> Tensor:
    """For a kernel that takes the strides of all dimensions but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


def aligned(x: Tensor) -> Tensor:
    """For a tensor copy engine."""
    return (x.clone() if x.data_ptr() % 16 else x).contiguous()


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return int(devices.properties(device).multi_processor_count) if device.type == "cuda" else 2


class Launcher:
    """Kernels list in `do_not_specialize` every integer that follows the image size.

    So a new size needs no new form.
    """

    def __init__(self, obtain: Callable[[Form], Function]) -> None:
        """`obtain` is asked for each form until it has given it."""
        self._obtain = obtain
        self._functions: dict[Hashable, Function] = {}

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
        types, values = _apart(kernel, args)
        key = (kernel.fn, warps, stages, *types, *constants.values())
        if (function := self._functions.get(key)) is None:
            form = _form(kernel, types, constants, warps, stages)
            function = self._functions[key] = self._obtain(form)
        function.launch(*grid, devices.current_stream(args[0].get_device()), *values)


class Rehearsal(Launcher):
    """Notes the forms that calls need, and launches nothing. Tensors on any device will do."""

    def __init__(self) -> None:
        self.forms: list[Form] = []

    def __call__(
        self,
        kernel: Any,
        grid: tuple[int, int, int],
        *args: Any,
        warps: int = 4,
        stages: int = 3,
        **constants: Any,
    ) -> None:
        form = _form(kernel, _apart(kernel, args)[0], constants, warps, stages)
        if form not in self.forms:
            self.forms.append(form)


def _apart(kernel: Any, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """What tells forms apart, as in Triton's own launch, and the values that are left to pass."""
    types: list[Any] = []
    values: list[Any] = []
    for arg, parameter in zip(args, kernel.params, strict=False):
        kind = type(arg)
        if kind is int:
            special = not parameter.do_not_specialize
            if special and arg == 1:
                types.append("1")
                continue
            types.append((_NARROW if arg < 2**31 else _WIDE)[special and arg % 16 == 0])
        elif kind is float:
            types.append("fp32")
        elif kind is Tiled:
            types.append((arg.tensor.dtype, arg.tile))
        else:
            names, arg = _POINTERS[arg.dtype], arg.data_ptr()
            types.append(names[arg % 16 == 0])
        values.append(arg)
    return types, values


def _form(
    kernel: Any, types: Sequence[Any], constants: dict[str, Any], warps: int, stages: int
) -> Form:
    names = (
        kind if isinstance(kind, str) else f"tensordesc<{_TYPES[kind[0]]}{list(kind[1])}>"
        for kind in types
    )
    name = f"{kernel.fn.__module__}:{kernel.fn.__name__}"
    return Form(name, tuple(names), tuple(constants.items()), warps, stages)
