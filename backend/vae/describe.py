"""What a host needs to describe an autoencoder. Each check raises `Unsupported`.

A stage reads a layer's weights and never calls it, so every layer must be of its exact stock kind.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..base.errors import Unsupported
from .network import Network
from .stages import Norm, Stage, total_scale


def require(holds: object, layer: object) -> None:
    if not holds:
        raise Unsupported(f"it has a {type(layer).__name__} that Warmstart has no kernels for")


def exactly(layer: Any, *kinds: type) -> Any:
    require(type(layer) in kinds, layer)
    return layer


def convolution(layer: Any, side: int = 3, stride: int = 1, *, pads: bool = True) -> Any:
    """One with a stride has no padding of its own."""
    padding = side // 2 if pads and stride == 1 else 0
    shape = (layer.kernel_size[-2:], layer.stride[-2:], tuple(layer.padding[-2:]))
    require(shape == ((side,) * 2, (stride,) * 2, (padding,) * 2), layer)
    require(layer.groups == 1 and set(layer.dilation) == {1} and layer.bias is not None, layer)
    return layer


def group_norm(layer: nn.GroupNorm) -> Norm:
    require(layer.affine, layer)
    return Norm(layer, groups=layer.num_groups, eps=layer.eps)


def only_silu(activation: Any, dropout: Any = None) -> None:
    exactly(activation, nn.SiLU)
    if dropout is not None:
        require(not (exactly(dropout, nn.Dropout).p and dropout.training), dropout)


def image_network(part: Any, row: Sequence[Stage]) -> Network:
    factor = int(max(scale := total_scale(row), 1 / scale))
    channels = part.conv_in.in_channels
    return Network(part, "forward", tuple(row), channels, factor, leave=Tensor.contiguous)
