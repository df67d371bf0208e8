"""SiLU and a linear layer on a few rows, as each residual block applies to the time embedding."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, power_of_two

_TILE = 8192  # weights


@triton.jit
def _silu_linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inner = tl.arange(0, DEPTH)[None, :]
    used = (column < width)[:, None] & (inner < depth)
    weights = tl.load(weight + column[:, None] * depth + inner, used, other=0.0).to(tl.float32)
    value = tl.load(x + row * depth + inner, inner < depth, other=0.0).to(tl.float32)
    total = tl.sum(weights * (value * tl.sigmoid(value)), 1)
    total += tl.load(bias + column, column < width).to(tl.float32)
    tl.store(out + row * width + column, total.to(out.dtype.element_ty), column < width)


def silu_linear(launch: Launcher, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (rows, depth), width = x.shape, len(weight)
    out, tile_depth = x.new_empty(rows, width), max(power_of_two(depth), 2048)
    columns = max(_TILE // tile_depth, 1)
    launch(
        _silu_linear, (-(-width // columns), rows, 1), x.contiguous(), weight.contiguous(),
        bias.contiguous(), out, width, depth, warps=8, COLUMNS=columns, DEPTH=tile_depth,
    )  # fmt: skip
    return out
