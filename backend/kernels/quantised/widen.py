"""An fp8 matrix times its scale, in 16 bits. It reads bytes, so it suits cards that lack fp8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher, ceil_div

_TILE = 4096


@triton.jit
def _widen(
    data: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    SCALED: tl.constexpr,
    E4M3: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    byte = tl.load(data + place, place < count).to(tl.uint16)
    factor = tl.load(scale).to(out.dtype.element_ty).to(tl.float32) if SCALED else 1.0
    if E4M3:  # as fp16, with an exponent that is 8 too small; all ones stand for NaN
        half = tl.where(byte & 127 == 127, 0x7E00, (byte & 128) << 8 | (byte & 127) << 7)
        factor *= 256
    else:  # e5m2 is the upper half of an fp16
        half = byte << 8
    value = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * factor
    tl.store(out + place, value.to(out.dtype.element_ty), place < count)


def widen(launch: Launcher, data: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = data.new_empty(data.shape, dtype=dtype)
    launch(
        _widen, (ceil_div(out.numel(), _TILE), 1, 1), data.view(torch.uint8).contiguous(),
        out if scale is None else scale, out, out.numel(), SCALED=scale is not None,
        E4M3=data.dtype == torch.float8_e4m3fn, TILE=_TILE,
    )  # fmt: skip
    return out
