"""The operations that convolution blocks are rewritten in. Feature maps stay channels-last.

The convolutions are cuDNN's own choice: its benchmark mode found none faster on the UNets' shapes,
and a Triton one won only on 8x8 maps, by up to 4 microseconds.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import Kernels
from ..torchutil.modules import convolve
from ..torchutil.padding import Seamless, seamless


def to_tokens(x: Tensor) -> Tensor:
    """(samples, rows, channels): a view, if `x` is channels-last."""
    return x.permute(0, 2, 3, 1).flatten(1, 2).contiguous()


def to_map(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


def is_pointwise(layer: nn.Module) -> bool:
    """Whether a layer is a matrix product over channels."""
    if isinstance(layer, nn.Conv2d):
        shape = (layer.kernel_size, layer.stride, layer.padding, layer.groups)
        return shape == ((1, 1), (1, 1), (0, 0), 1)
    return isinstance(layer, nn.Linear)


def is_plain_3x3(layer: nn.Conv2d) -> bool:
    shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
    known = layer.padding_mode in ("zeros", "circular")
    return shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and known


def transposed(weight: Tensor) -> Tensor:
    """Doubling pixels and a 3x3 convolution, as one transposed 4x4 one with 4/9 of the work."""
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    return F.avg_pool2d(wide.flip(2, 3), 2, 1, 1, divisor_override=1).transpose(0, 1)


def doubling(way: Seamless | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With a `transposed` weight. Without a `way`, the padding is zeros."""
    if way is None:
        return F.conv_transpose2d(x, weight, bias, stride=2, padding=1)
    return way.doubling(x, weight, bias)


class ChannelsLast:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def norm(
        self,
        layer: nn.GroupNorm,
        x: Tensor,
        *,
        silu: bool = False,
        channel_shift: Tensor | None = None,
        sample_shift: Tensor | None = None,
    ) -> Tensor:
        tokens = self.kernels.group_norm(
            to_tokens(x), layer.num_groups, layer.weight, layer.bias, layer.eps,
            silu=silu, channel_shift=channel_shift, sample_shift=sample_shift,
        )  # fmt: skip
        return to_map(tokens, x)

    def conv(self, layer: nn.Conv2d, x: Tensor, *, with_bias: bool = True) -> Tensor:
        if is_pointwise(layer):
            return to_map(self.project(layer, to_tokens(x), with_bias=with_bias), x)
        x = x.contiguous(memory_format=torch.channels_last)
        run = seamless(layer) or partial(convolve, layer)
        return run(x, layer.weight.to(x.dtype), _bias(layer, x, with_bias))

    def project(
        self, layer: nn.Linear | nn.Conv2d, tokens: Tensor, *, with_bias: bool = True
    ) -> Tensor:
        if _is_packed(layer):
            packed: Any = layer.weight
            return packed.linear(tokens, _bias(layer, tokens, with_bias))
        weight = layer.weight.flatten(1).to(tokens.dtype)
        return F.linear(tokens, weight, _bias(layer, tokens, with_bias))

    def upsample(
        self, layer: nn.Conv2d, x: Tensor, size: Sequence[int] | None, weight: Tensor | None
    ) -> Tensor:
        """Repeats pixels, then convolves. `weight` is the `transposed` one, if that is kept."""
        if size is not None and tuple(size) != (2 * x.shape[2], 2 * x.shape[3]):
            return self.conv(layer, F.interpolate(x, size, mode="nearest"))
        weight = transposed(layer.weight) if weight is None else weight
        x = x.contiguous(memory_format=torch.channels_last)
        weight = weight.to(x.dtype).contiguous(memory_format=torch.channels_last)
        return doubling(seamless(layer), x, weight, _bias(layer, x, True))

    def add(self, x: Tensor, skip: Tensor, bias: Tensor) -> Tensor:
        return to_map(self.kernels.residual_add(to_tokens(x), to_tokens(skip), bias), x)

    def res_block(
        self, layers: Sequence[Any], time_layer: nn.Linear, shortcut: Any, x: Tensor, emb: Tensor
    ) -> Tensor:
        """A UNet's residual block. `layers` are a norm and a convolution, and the same again."""
        first_norm, first_conv, second_norm, second_conv = layers
        x = x.contiguous(memory_format=torch.channels_last)
        if _is_packed(time_layer):
            time = time_layer(F.silu(emb))
        else:
            time = self.kernels.silu_linear(emb, time_layer.weight, time_layer.bias)
        h = self.conv(first_conv, self.norm(first_norm, x, silu=True), with_bias=False)
        h = self.norm(second_norm, h, silu=True, channel_shift=first_conv.bias, sample_shift=time)
        h = self.conv(second_conv, h, with_bias=False)
        if isinstance(shortcut, nn.Conv2d):
            x = self.conv(shortcut, x)
        return self.add(h, x, second_conv.bias)


def _is_packed(layer: nn.Module) -> bool:
    """Its weight is then one of `weights.formats`, which has its own product."""
    return not isinstance(layer.weight, Tensor)


def _bias(layer: nn.Linear | nn.Conv2d, x: Tensor, wanted: bool) -> Tensor | None:
    return layer.bias.to(x.dtype) if wanted and layer.bias is not None else None
