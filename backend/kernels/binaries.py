"""A built kernel as plain data: its machine code, and all that a launch needs to know about it."""

import json
from typing import Any, NamedTuple

#: Triton's names for what a kernel takes, as `struct` packs them. All pointers are "Q".
CODES = {"i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp32": "f", "fp64": "d"}
#: A tensor descriptor is a map for the copy engine. Its tensor's sizes and strides follow it.
MAP = "M"


class Binary(NamedTuple):
    name: str
    parameters: str  # one of `CODES`, or `MAP`, for each
    threads: int
    shared: int  # bytes
    maps: list[dict[str, Any]]  # for each `MAP`, how the code expects its tiles
    image: bytes

    def to_bytes(self) -> bytes:
        return json.dumps(self[:-1]).encode() + b"\n" + self.image

    @classmethod
    def from_bytes(cls, data: bytes) -> "Binary":
        header, _, image = data.partition(b"\n")
        return cls._make([*json.loads(header), image])


class Form(NamedTuple):
    """One of our kernels, with all that Triton specialises it on. It suits JSON."""

    kernel: str  # "module:name"
    #: Triton's, for each parameter that is no constant. ":16" marks a multiple of 16, and "1" a 1.
    types: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Form":
        kernel, types, constants, warps, stages = fields
        return cls(kernel, tuple(types), tuple(map(tuple, constants)), warps, stages)


class Target(NamedTuple):
    """A kind of GPU, as Triton names it."""

    backend: str
    arch: int | str
    warp_size: int
