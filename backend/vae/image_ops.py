"""What stages are written in: channels-last convolutions, norms and sums."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..host import Host
from ..kernels import Kernels
from ..ops.channels_last import doubling, transposed
from ..torchutil.modules import convolve
from ..torchutil.padding import Seamless
from .stages import Features, Norm, Residual, Shape, Stage, shapes, with_inputs
from .weights import Weights

_ALIGNMENT = 16  # tokens; other counts put the products on slow kernels
_MOST_QUERIES, _FEWEST_QUERIES = 4096, 64  # at a time
_BYTES_A_SCORE = 6


class ImageOps:
    """For one call on a batch of images."""

    def __init__(self, kernels: Kernels, host: Host, weights: Weights) -> None:
        self.kernels, self.weights, self._host = kernels, weights, host
        self._constants: dict[tuple[int, int], Tensor] = {}
        self.seamless: Mapping[nn.Module, Seamless] = {}
        self.chunk = 0  # the elements of a video that a stage takes at once
        self.score_bytes = 0.0  # what attention may take for its scores
        #: While the features are a strip, it gives the whole image's moments.
        self.whole_moments: Callable[[Norm, Features], Tensor] | None = None

    @staticmethod
    def peak_elements(stages: Sequence[Stage], given: Shape, chunk: int) -> int:
        """The most that `run` has in memory at once."""
        return max(stage.footprint(shape) for stage, shape in with_inputs(stages, given))

    @staticmethod
    def largest_map(stages: Sequence[Stage], given: Shape) -> int:
        """The most elements that one convolution reads or writes."""
        return max(shape.size for shape in shapes(stages, given))

    def run(self, stages: Sequence[Stage], x: Features) -> Features:
        for stage in stages:
            self._host.jobs.check_cancelled()
            given, x = x, stage.forward(self, x)
            if given is not x:
                given.take()
            if self.whole_moments is None:  # no other strip will want them
                self.weights.drop_packed()
        return x

    def normalise(
        self,
        norm: Norm,
        x: Features,
        *,
        silu: bool = False,
        out: Tensor | None = None,
        mirrored: bool = False,
    ) -> Tensor:
        if norm.groups is None:
            (weight,) = self.weights.of_norm(norm) or [self._filled(x, 1)]
            return self.kernels.rms_norm(
                x.tensor, weight, self._shift(x), eps=norm.eps, silu=silu, out=out,
                mirrored=mirrored,
            )  # fmt: skip
        moments = x.moments if self.whole_moments is None else self.whole_moments(norm, x)
        result = self.kernels.group_norm(
            x.tensor.flatten(1, 2), norm.groups, *self.weights.of_norm(norm), norm.eps, silu=silu,
            channel_shift=self._shift(x), moments=moments, out=out, mirrored=mirrored,
        )  # fmt: skip
        return result.view(x.tensor.shape) if out is None else out

    def convolve(
        self, layer: Any, x: Features, norm: Norm | None = None, *, keep: bool = False
    ) -> Features:
        """With a `norm`, that and SiLU come first. Unless told to `keep` it, `x` is used up."""
        if norm is None:
            given = x.with_bias()
        else:
            given = self.normalise(norm, x, silu=True, out=None if keep else x.tensor)
        if not keep:
            x.take()
        weight, bias = self.weights.of_convolution(layer)
        run = self.seamless.get(layer) or partial(convolve, layer)
        return from_maps(run(given.movedim(3, 1), weight, None), bias)

    def project(self, layer: Any, x: Features) -> Features:
        weight, bias = self.weights.of_convolution(layer, _as_matrix)
        if x.bias is not None:
            bias = torch.addmv(bias, weight.to(bias.dtype), x.bias)
        return Features(F.linear(x.tensor, weight), bias)

    def add(self, x: Features, skip: Features) -> Features:
        total, moments = self.kernels.add_with_moments(*self._addends(x, skip))
        return Features(total.view(x.tensor.shape), moments=moments)

    def add_skip(self, stage: Residual, x: Features, skip: Features) -> Features:
        return self.add(x, skip)

    def attend(self, projections: Sequence[Any], x: Tensor) -> Tensor:
        matrices = [self.weights.of_convolution(layer, _as_matrix) for layer in projections]
        weight, bias = (torch.cat(parts).to(x.dtype) for parts in zip(*matrices, strict=True))
        tokens = x.flatten(1, 2)
        return wide_attention(self.kernels, tokens, weight, bias, self.score_bytes).view(x.shape)

    def upsample(self, layer: Any, x: Features) -> Features:
        given = x.with_bias().movedim(3, 1)
        if layer.padding_mode != "zeros" and layer not in self.seamless:
            doubled = F.interpolate(given, scale_factor=2.0, mode="nearest")
            weight, bias = self.weights.of_convolution(layer)
            return from_maps(convolve(layer, doubled, weight, None), bias)
        weight, bias = self.weights.of_convolution(layer, transposed)
        return from_maps(doubling(self.seamless.get(layer), given, weight, None), bias)

    def downsample(self, layer: Any, x: Features) -> Features:
        weight, bias = self.weights.of_convolution(layer, _one_sided)
        return from_maps(F.conv2d(x.with_bias().movedim(3, 1), weight, stride=2, padding=1), bias)

    def _shift(self, x: Features) -> Tensor:
        """Zeros stand for no bias, so that each kernel has one form to compile."""
        return self._filled(x, 0) if x.bias is None else x.bias

    def _filled(self, x: Features, value: int) -> Tensor:
        """A number for each channel."""
        if (key := (x.shape.channels, value)) not in self._constants:
            wide = torch.promote_types(x.tensor.dtype, torch.float32)
            self._constants[key] = x.tensor.new_full(key[:1], value, dtype=wide)
        return self._constants[key]

    def _addends(self, x: Features, skip: Features) -> tuple[Tensor, Tensor, Tensor]:
        bias = self._shift(x) if skip.bias is None else self._shift(x) + skip.bias
        return x.tensor.flatten(1, 2), skip.tensor.flatten(1, 2), bias


def _as_matrix(weight: Tensor) -> Tensor:
    return weight.flatten(1)


def _one_sided(weight: Tensor) -> Tensor:
    """A 4x4 kernel that ignores the near edges' padding, so no padded copy of a map is needed."""
    return F.pad(weight, (1, 0, 1, 0))


def from_maps(maps: Tensor, bias: Tensor) -> Features:
    return Features(maps.movedim(1, 3).contiguous(), bias)


def wide_attention(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor, room: float
) -> Tensor:
    """Attention with a single head as wide as the feature map, in `room` bytes of scores.

    `x` is (items, tokens, channels), and is overwritten. `weight` makes queries, keys and values.
    Scores stay in fp32, as in the fused kernels: a trained VAE's are too large for 16 bits.
    """
    _, tokens, channels = x.shape
    if not x.is_cuda or x.dtype.itemsize > 2:
        q, k, v = F.linear(x, weight, bias)[:, None].chunk(3, -1)
        return x.copy_(F.scaled_dot_product_attention(q, k, v)[:, 0])
    padding = -tokens % _ALIGNMENT
    fitting = int(min(room / (_BYTES_A_SCORE * tokens), _MOST_QUERIES))
    step = max(fitting // _FEWEST_QUERIES, 1) * _FEWEST_QUERIES
    for item in x:
        padded = F.pad(item, (0, 0, 0, padding)) if padding else item
        q, k, v = F.linear(padded, weight, bias).chunk(3, -1)
        for queries, out in zip(q[:tokens].split(step), item.split(step), strict=True):
            scores = torch.mm(queries, k.T, out_dtype=torch.float32)
            shares, totals = kernels.softmax(scores, tokens, channels**-0.5, x.dtype)
            del scores
            torch.div(torch.mm(shares, v, out_dtype=torch.float32), totals, out=out)
            del shares
    return x
