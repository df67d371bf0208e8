"""Loads a kernel's binary onto a GPU and launches it, through the driver alone.

Triton's own launch first hashes all of Triton and builds a C module for each signature, which takes
seconds. It also rejects a tensor that is not mapped yet, as in a capture under cudaMallocAsync.
"""

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torchutil import devices
from .binaries import MAP, Binary

_SLOT, _MAP_BYTES = 8, 128
_PLAIN_SHARED = 48 * 1024  # bytes that a kernel gets without asking
_MOST_SHARED, _PREFER_SHARED, _PROMOTE_128_BYTES = 8, 1, 2  # the driver's enumerators
_MAP_TYPES = {torch.int8: 0, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
# Up to this version, the driver sets a bit in a small tensor's map that makes a GPU read too far.
_FAULTY_DRIVER, _SMALL_TENSOR, _FAULTY_BIT = 13010, 128 * 1024, 1 << 21


class Tiled(NamedTuple):
    """A contiguous tensor that a kernel gets as a descriptor, to load or store whole tiles."""

    tensor: Tensor
    tile: tuple[int, ...]


class _Arguments(threading.local):
    """Where one thread puts a launch's arguments. The driver is given the address of each."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.values = ctypes.create_string_buffer(sum(sizes))
        starts = itertools.accumulate(sizes[:-1], initial=ctypes.addressof(self.values))
        self.addresses = (c_void_p * len(sizes))(*starts)


class Function:
    """It stays on the device until the process ends."""

    def __init__(self, binary: Binary, device: torch.device) -> None:
        self._device, self._threads, self._shared = device, binary.threads, binary.shared
        self._maps = [(tuple(it["block_size"]), it["swizzle"]) for it in binary.maps]
        slots = list(map(_slot, binary.parameters))
        self._pack = struct.Struct("<" + "".join(slots[:-2])).pack_into  # the last two stay null
        self._arguments = _Arguments([struct.calcsize(f"<{slot}") for slot in slots])
        self._handle, module = c_void_p(), c_void_p()
        driver, check = devices.driver(), devices.check
        with devices.context_of(device):
            check(driver.cuModuleLoadData(byref(module), binary.image))
            check(driver.cuModuleGetFunction(byref(self._handle), module, binary.name.encode()))
            if binary.shared > _PLAIN_SHARED and torch.version.hip is None:
                check(driver.cuFuncSetAttribute(self._handle, _MOST_SHARED, binary.shared))
                check(driver.cuFuncSetCacheConfig(self._handle, _PREFER_SHARED))
        self._launch_kernel = driver.cuLaunchKernel

    def launch(self, x: int, y: int, z: int, stream: int, *values: Any) -> None:
        """On a grid of programs. A tensor is given as its address, unless it is `Tiled`."""
        if not (x and y and z):
            return
        try:
            self._launch(x, y, z, stream, values)
        except RuntimeError:  # this thread may have another device's context, or none yet
            with devices.context_of(self._device):
                self._launch(x, y, z, stream, values)

    def _launch(self, x: int, y: int, z: int, stream: int, values: Sequence[Any]) -> None:
        arguments = self._arguments
        self._pack(arguments.values, 0, *(self._spelt_out(values) if self._maps else values))
        if error := self._launch_kernel(
            self._handle, x, y, z, self._threads, 1, 1, self._shared, c_void_p(stream),
            arguments.addresses, None,
        ):  # fmt: skip
            devices.check(error)

    def _spelt_out(self, values: Sequence[Any]) -> list[Any]:
        result, maps = list[Any](), iter(self._maps)
        for value in values:
            if type(value) is Tiled:
                x = value.tensor
                result += _descriptor(x.data_ptr(), x.dtype, x.shape, *next(maps))
            else:
                result.append(value)
        return result


def _slot(code: str) -> str:
    """As `struct` spells it."""
    return f"{_MAP_BYTES}s" if code == MAP else code + "x" * (_SLOT - struct.calcsize(f"<{code}"))


@functools.lru_cache(maxsize=2048)  # weights stay put, and activations take turns at few addresses
def _descriptor(
    address: int, dtype: torch.dtype, shape: Sequence[int], box: Sequence[int], swizzle: int
) -> tuple[Any, ...]:
    """A map for the copy engine, then the sizes and the strides."""
    rank, driver, version = len(shape), devices.driver(), c_int()
    wide, narrow = c_uint64 * rank, c_uint32 * rank
    # The driver counts dimensions from the innermost, and wants the map itself aligned.
    spans = list(itertools.accumulate(reversed(shape), int.__mul__, initial=1))
    room = ctypes.create_string_buffer(2 * _MAP_BYTES)
    words = (c_uint64 * (_MAP_BYTES // 8)).from_buffer(room, -ctypes.addressof(room) % _MAP_BYTES)
    error = driver.cuTensorMapEncodeTiled(
        words, _MAP_TYPES[dtype], rank, c_void_p(address), wide(*reversed(shape)),
        wide(*(span * dtype.itemsize for span in spans[1:])), narrow(*reversed(box)),
        narrow(*[1] * rank), 0, swizzle, _PROMOTE_128_BYTES, 0,
    )  # fmt: skip
    devices.check(error or driver.cuDriverGetVersion(byref(version)))
    if version.value <= _FAULTY_DRIVER and spans[-1] * dtype.itemsize < _SMALL_TENSOR:
        words[1] &= ~_FAULTY_BIT
    return bytes(words), *shape, *spans[-2::-1]
