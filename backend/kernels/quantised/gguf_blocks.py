"""GGUF's common block types, and how they unpack in plain PyTorch.

A row of weights is a row of blocks. Numbers are little-endian, and `d` and `min` are fp16.

| type | a block's bytes                                         | a weight                       |
|------|---------------------------------------------------------|--------------------------------|
| Q8_0 | d, 32 signed bytes                                      | d * q                          |
| Q4_0 | d, 16 bytes: low nibbles first, then high ones          | d * (q - 8)                    |
| Q4_K | d, min, 8 scales and 8 offsets of 6 bits, 4 x 32 bytes  | d * scale * q - min * offset   |
| Q5_K | the same, with 32 bytes of fifth bits before the last   | the same                       |
| Q6_K | 2 x 64 bytes of low bits, 2 x 32 of high, 16 scales, d  | d * scale * (q - 32)           |
"""

from enum import Enum

import torch
from torch import Tensor


class BlockType(Enum):
    """The weights in a block, and its bytes."""

    BF16 = 1, 2
    Q8_0 = 32, 34
    Q4_0 = 32, 18
    Q4_K = 256, 144
    Q5_K = 256, 176
    Q6_K = 256, 210

    def width(self, data: Tensor) -> int:
        """Of the matrix whose rows have these bytes."""
        weights, size = self.value
        return data.shape[1] // size * weights


def unpack(
    data: Tensor,
    kind: BlockType,
    work: torch.dtype,
    up: Tensor | None,
    down: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The matrix, computed in `work`, plus `up @ down`. `data` has one row of bytes for each."""
    blocks = data.reshape(-1, kind.value[1])
    weight = _values(blocks, kind, work).reshape(len(data), -1).to(dtype)
    return weight if up is None or down is None else torch.addmm(weight, up, down)


def _values(blocks: Tensor, kind: BlockType, work: torch.dtype) -> Tensor:
    def half(at: int) -> Tensor:
        return blocks[:, at : at + 2].contiguous().view(torch.float16).to(work)[:, None]

    if kind is BlockType.BF16:
        return blocks.view(torch.bfloat16)
    if kind is BlockType.Q8_0:
        return half(0) * blocks[:, None, 2:].view(torch.int8)
    if kind is BlockType.Q4_0:
        return half(0) * (_fields(blocks[:, 2:], 16, 4).view(torch.int8) - 8)
    if kind is BlockType.Q6_K:
        low = _fields(blocks[:, :128], 64, 4).view(-1, 16, 16)
        high = _fields(blocks[:, 128:192], 32, 2).view(-1, 16, 16)
        scales = half(208) * blocks[:, 192:208, None].view(torch.int8)
        return scales * ((low | high << 4).view(torch.int8) - 32)
    # The first four scales and offsets have a byte each, whose top bits belong to the last four.
    first = blocks[:, 4:12].unflatten(1, (2, 4))
    both = torch.cat([first & 63, _fields(blocks[:, 12:16], 4, 4) | first >> 6 << 4], 2)
    values = _fields(blocks[:, -128:], 32, 4)
    if kind is BlockType.Q5_K:
        values |= _fields(blocks[:, 16:48], 32, 1) << 4
    return half(0) * both[:, 0, :, None] * values - half(2) * both[:, 1, :, None]


def _fields(packed: Tensor, run: int, bits: int) -> Tensor:
    """(blocks, runs, `run`): a `run` of bytes holds several runs of values, low bits first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.unflatten(1, (-1, 1, run)) >> shifts & 2**bits - 1).flatten(1, 2)
