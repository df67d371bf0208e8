"""What passes from one stage to the next."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

_NOTHING = torch.empty(0, device="cpu")


class Shape(NamedTuple):
    items: int  # the images of a batch, or the frames of one video
    rows: int
    columns: int
    channels: int

    @property
    def size(self) -> int:
        return self.items * self.rows * self.columns * self.channels


@dataclass
class Features:
    """A stage may overwrite the features that it is given."""

    tensor: Tensor  # contiguous, of a `Shape`
    #: In fp32, and still to be added. Most stages take it in without a pass of its own.
    bias: Tensor | None = None
    moments: Tensor | None = None  # of `tensor`, if they came for free

    @property
    def shape(self) -> Shape:
        return Shape(*self.tensor.shape)

    def take(self) -> Tensor:
        """Lets go of the tensor, so that no caller keeps it in memory."""
        tensor, self.tensor = self.tensor, _NOTHING
        return tensor

    def settled(self) -> Tensor:
        """The tensor with its bias added."""
        if self.bias is not None:
            self.tensor += self.bias
            self.bias = self.moments = None
        return self.tensor


class Norm(NamedTuple):
    """With `groups`, GroupNorm. Without, an RMS norm of each pixel."""

    layer: nn.Module
    weights: tuple[str, ...] = ("weight", "bias")
    groups: int | None = None
    eps: float = 0.0
