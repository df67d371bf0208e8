"""What the kernels that round to 8 bits are given and what they compute, in plain PyTorch."""

from enum import Enum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...torchutil.products import whole_product

FP8, FP8_MOST = torch.float8_e4m3fn, 448.0
LEAST_BOUND, LEAST_INT8_SCALE = 1e-12, 1e-30  # so that a row of zeros has a scale


class RowStep(Enum):
    """What is done to a token on its way into a product."""

    NOTHING = "nothing"
    GELU = "GELU"  # the form with tanh
    SWIGLU = "SwiGLU"
    LAYER_NORM = "layer norm"
    RMS_NORM = "RMS norm"


class Rows(NamedTuple):
    """A product's input, not computed yet: `before`, joined with the step's result on `x`."""

    x: Tensor
    step: RowStep = RowStep.NOTHING
    factor: Tensor | None = None  # what SwiGLU's gate multiplies
    before: Tensor | None = None
    gain: Tensor | None = None  # a norm has both, each (samples or 1, channels)
    shift: Tensor | None = None
    eps: float = 0.0

    @property
    def width(self) -> int:
        return self.x.shape[-1] + (0 if self.before is None else self.before.shape[-1])

    def suit_kernel(self, group: int) -> bool:
        """Whether a token fits a program's registers, and no rotation spans two of its tiles."""
        return group <= 256 and self.x.shape[-1] % (group or 1) == 0 and self.width <= 2**16

    def first(self, count: int) -> "Rows":
        """Up to `count` tokens, all with the first sample's gain and shift."""

        def cut(part: Tensor | None, most: int) -> Tensor | None:
            return None if part is None else part.reshape(-1, part.shape[-1])[:most]

        return self._replace(
            x=self.x.reshape(-1, self.x.shape[-1])[:count], factor=cut(self.factor, count),
            before=cut(self.before, count), gain=cut(self.gain, 1), shift=cut(self.shift, 1),
        )  # fmt: skip

    def computed(self) -> Tensor:
        x = self.x
        if self.step is RowStep.GELU:
            x = F.gelu(x, approximate="tanh")
        elif self.factor is not None:
            x = F.silu(x).mul_(self.factor)
        elif self.gain is not None and self.shift is not None:
            norm = F.layer_norm if self.step is RowStep.LAYER_NORM else F.rms_norm
            normed = norm(x, x.shape[-1:], eps=self.eps).reshape(len(self.gain), -1, x.shape[-1])
            gain, shift = (part[:, None].to(x.dtype) for part in (self.gain, self.shift))
            x = torch.addcmul(shift, normed, gain).view(x.shape)
        return x if self.before is None else torch.cat([self.before, x], -1)


class Tiling(NamedTuple):
    """One form of the int8 product. All give the same bits."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    copy_engine: bool = False
    resident: bool = False  # by `hopper_product`


def rotated(x: Tensor, group: int) -> Tensor:
    """Each `group` of channels times the regular Hadamard matrix, which is its own inverse.

    That is the Kronecker power of the 4x4 matrix of ones with -1 on its antidiagonal, scaled to
    keep lengths. `group` is a power of 4, or 0 for no rotation.
    """
    if not group:
        return x
    index = torch.arange(group, device=x.device)
    differing = index[:, None] ^ index
    flips = sum((differing >> bit & 3) == 3 for bit in range(0, group.bit_length() - 1, 2))
    matrix = (1 - 2 * (flips % 2)) * group**-0.5
    return (x.unflatten(-1, (-1, group)) @ matrix.to(x.dtype)).flatten(-2)


def int8_rows(rows: Rows, group: int) -> tuple[Tensor, Tensor]:
    """The rotated tokens as an int8 matrix, and a column with the scale of each."""
    x = rotated(rows.computed().reshape(-1, rows.width), group)
    scales = (x.abs().amax(1, keepdim=True).float() / 127).clamp_min(LEAST_INT8_SCALE)
    return (x / scales).round_().to(torch.int8), scales


def int8_product(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    tiling: Tiling | None = None,
) -> Tensor:
    """`scales` is one number, or one for each row of `weight`."""
    result = whole_product(x, weight).mul_(x_scales).mul_(scales.reshape(-1))
    return (result if bias is None else result.add_(bias)).to(dtype)


def quantise(x: Tensor, before: Tensor | None, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Rows of `before` followed by the tanh GELU of `x`, in fp8, and the scale of each row.

    Unless one `scale` is given for all, it comes from `x` itself: GELU makes nothing larger.
    """
    given = [part.float() for part in (before, x) if part is not None]
    scales = row_scales(torch.cat(given, 1)) if scale is None else scale.float().repeat(len(x), 1)
    values = torch.cat([*given[:-1], F.gelu(given[-1], approximate="tanh")], 1)
    return to_fp8(values, scales), scales


def to_fp8(x: Tensor, scales: Tensor, dtype: torch.dtype = FP8) -> Tensor:
    most = torch.finfo(dtype).max
    return (x.float() * scales.float().reciprocal()).clamp(-most, most).to(dtype)


def row_scales(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True).float().clamp_min(LEAST_BOUND) / FP8_MOST


def widen(data: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """An fp8 matrix times its one scale, if it has one."""
    wide = data.to(dtype)
    return wide if scale is None else wide.mul_(scale.reshape(()).to(dtype))
