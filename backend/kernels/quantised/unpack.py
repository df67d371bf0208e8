"""Unpacks a GGUF matrix and adds a LoRA to it, in one pass. `gguf_blocks` has the layouts.

Blocks are aligned to two bytes, so all loads are of pairs of bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher, ceil_div
from .gguf_blocks import BlockType

#: Rows in a turn, turns, warps and stages.
_PLAIN, _PATCHED = (16, 1, 4, 1), (16, 16, 4, 2)
_KEPT_BYTES = 128  # of each column of a LoRA


@triton.jit
def _pairs(place: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(place, inside, other=0).to(tl.int32) & 0xFFFF


@triton.jit
def _half(place: tl.tensor, inside: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    return tl.load(place, inside, other=0).to(tl.float16, bitcast=True).to(WORK)


@triton.jit
def _byte(block: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return _pairs(block + index // 2, inside) >> index % 2 * 8 & 255


@triton.jit
def _scaled(
    q: tl.tensor, scale: tl.tensor, ZERO: tl.constexpr, WORK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of both bytes of a pair. In an fp16 of 1024 or more, the low bits count whole numbers."""
    even = ((q & 255) | 0x6400).to(tl.int16).to(tl.float16, bitcast=True) - (1024 + ZERO)
    odd = ((q >> 8) | 0x6400).to(tl.int16).to(tl.float16, bitcast=True) - (1024 + ZERO)
    return scale * even.to(WORK), scale * odd.to(WORK)


@triton.jit
def _tile(
    data: tl.tensor, span: tl.tensor, width: tl.tensor, KIND: tl.constexpr, WORK: tl.constexpr
) -> tl.tensor:
    """Of each row that `data` points to, 256 columns: 8 runs of 32 weights, each of 16 pairs."""
    run, pair = tl.arange(0, 8)[None, :, None], tl.arange(0, 16)[None, None, :]
    inside = (span * 8 + run) * 32 < width
    if KIND == "BF16":
        place = (span * 8 + run) * 32 + 2 * pair
        even = (_pairs(data + place, place < width) << 16).to(tl.float32, bitcast=True)
        odd = (_pairs(data + place + 1, place + 1 < width) << 16).to(tl.float32, bitcast=True)
    elif KIND == "Q8_0":
        block = data + (span * 8 + run) * 17
        q = _pairs(block + 1 + pair, inside) ^ 0x8080
        even, odd = _scaled(q, _half(block, inside, WORK), 128, WORK)
    elif KIND == "Q4_0":
        block = data + (span * 8 + run) * 9
        q = _pairs(block + 1 + pair % 8, inside) >> pair // 8 * 4 & 0x0F0F
        even, odd = _scaled(q, _half(block, inside, WORK), 8, WORK)
    elif KIND == "Q6_K":
        block = data + span * 105 + 0 * run
        low = _pairs(block + run // 4 * 32 + run % 2 * 16 + pair, inside) >> run % 4 // 2 * 4
        high = _pairs(block + 64 + run // 4 * 16 + pair, inside) >> run % 4 * 2
        scale = (_pairs(block + 96 + run, inside) >> pair // 8 * 8).to(tl.int8).to(WORK)
        q = low & 0x0F0F | (high & 0x0303) << 4
        even, odd = _scaled(q, _half(block + 104, inside, WORK) * scale, 32, WORK)
    else:
        PAIRS: tl.constexpr = 88 if KIND == "Q5_K" else 72
        block = data + span * PAIRS + 0 * run
        q = _pairs(block + PAIRS - 64 + run // 2 * 16 + pair, inside) >> run % 2 * 4 & 0x0F0F
        if KIND == "Q5_K":
            q |= (_pairs(block + 8 + pair, inside) >> run & 0x0101) << 4
        scale, offset = _byte(block, 4 + run % 4, inside), _byte(block, 8 + run % 4, inside)
        last = _byte(block, 12 + run % 4, inside)
        scale = tl.where(run < 4, scale & 63, last & 15 | scale >> 6 << 4).to(WORK)
        offset = tl.where(run < 4, offset & 63, last >> 4 | offset >> 6 << 4).to(WORK)
        even, odd = _scaled(q, _half(block, inside, WORK) * scale, 0, WORK)
        offset *= _half(block + 1, inside, WORK)
        even, odd = even - offset, odd - offset
    return tl.join(even, odd).reshape(data.shape[0], 256)


@triton.jit
def _down(
    down: tl.tensor, inner: tl.tensor, column: tl.tensor, rank: tl.tensor, width: tl.tensor
) -> tl.tensor:
    used = (inner[:, None] < rank) & (column < width)
    return tl.load(down + inner[:, None] * width + column, used, other=0.0)


@triton.jit(do_not_specialize=["rows"])
def _unpack(
    data: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    rank: tl.tensor,
    KIND: tl.constexpr,
    WORK_NAME: tl.constexpr,
    ROWS: tl.constexpr,
    TURNS: tl.constexpr,
    RANK: tl.constexpr,  # so many rows of `down` are kept for all turns; 0 without a LoRA
    DEEPER: tl.constexpr,  # the LoRA has more
) -> None:
    HALF: tl.constexpr = tl.float16 if WORK_NAME == "torch.float16" else tl.bfloat16
    WORK: tl.constexpr = tl.float32 if WORK_NAME == "torch.float32" else HALF
    span = tl.program_id(0)
    column = span * 256 + tl.arange(0, 256)[None, :]
    if RANK:
        inner = tl.arange(0, RANK)
        kept = _down(down, inner, column, rank, width)
    for turn in range(TURNS):
        row = (tl.program_id(1) * TURNS + turn) * ROWS + tl.arange(0, ROWS)
        read = tl.minimum(row, rows - 1).to(tl.int64)[:, None]
        weight = _tile(data + read[:, :, None] * pitch, span, width, KIND, WORK)
        weight = weight.to(out.dtype.element_ty)
        if RANK:
            factor = up + read * rank + inner[None, :]
            left = tl.load(factor, inner[None, :] < rank, other=0.0)
            change = tl.dot(left, kept, input_precision="ieee")
            if DEEPER:
                for start in range(RANK, rank, RANK):
                    left = tl.load(factor + start, inner[None, :] + start < rank, other=0.0)
                    right = _down(down, inner + start, column, rank, width)
                    change = tl.dot(left, right, change, input_precision="ieee")
            weight += change.to(out.dtype.element_ty)
        tl.store(out + read * width + column, weight, (row < rows)[:, None] & (column < width))


def unpack(
    launch: Launcher,
    data: Tensor,
    kind: BlockType,
    work: torch.dtype,
    up: Tensor | None,
    down: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    pairs, width = data.contiguous().view(torch.int16), kind.width(data)
    out, rank = data.new_empty(len(data), width, dtype=dtype), 0 if down is None else len(down)
    factors = [out if part is None else part.contiguous() for part in (up, down)]
    rows, turns, warps, stages = _PATCHED if rank else _PLAIN
    kept = _KEPT_BYTES // dtype.itemsize if rank else 0
    launch(
        _unpack, (ceil_div(width, 256), ceil_div(len(out), rows * turns), 1), pairs, *factors, out,
        len(out), width, pairs.shape[1], rank, warps=warps, stages=stages,
        KIND=kind.name, WORK_NAME=str(work), ROWS=rows, TURNS=turns, RANK=kept,
        DEEPER=rank > kept,
    )  # fmt: skip
    return out
