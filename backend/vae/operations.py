"""What stages are written in: channels-last convolutions, norms and sums, for images and videos."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compiler.modules import convolve
from ..host import Host
from ..kernels import Kernels
from . import weights as forms
from .features import Features, Norm, Shape
from .stages import Stage, shapes
from .wide_attention import attend

_FRAMES = 4  # at a time; an encoder halves them twice, so it must be a multiple of 4


class Operations:
    """For one call on a batch of images."""

    first_frame = True

    def __init__(self, kernels: Kernels, host: Host, dtype: torch.dtype) -> None:
        self.kernels, self.weights, self._host = kernels, forms.Weights(host, dtype), host
        self.history: dict[nn.Module, Tensor] = {}  # a video's latest frames, by their next layer
        self.score_bytes = 0.0  # what attention may take for its scores
        #: While the features are a strip, it gives the whole image's moments.
        self.whole_moments: Callable[[Norm, Features], Tensor] | None = None

    @staticmethod
    def elements(stages: Sequence[Stage], given: Shape) -> int:
        """The most that `run` has in memory at once."""
        pairs = zip(stages, shapes(stages, given), strict=False)
        return max(stage.footprint(shape) for stage, shape in pairs)

    def run(self, stages: Sequence[Stage], x: Features) -> Features:
        for stage in stages:
            self._host.check_cancelled()
            x = stage.forward(self, x)
            if self.whole_moments is None:  # no other strip will want them
                self.weights.forget()
        return x

    def normalise(
        self, norm: Norm, x: Features, *, silu: bool = False, in_place: bool = False
    ) -> Tensor:
        moments = x.moments if self.whole_moments is None else self.whole_moments(norm, x)
        result = self.kernels.group_norm(
            x.tensor.flatten(1, 2), norm.groups, *self.weights.of_norm(norm), norm.eps, silu=silu,
            channel_shift=self._shift(x), moments=moments, in_place=in_place,
        )  # fmt: skip
        return result.view(x.tensor.shape)

    def convolve(
        self, layer: Any, x: Features, norm: Norm | None = None, *, keep: bool = False
    ) -> Features:
        """With a `norm`, that and SiLU come first. Unless told to `keep` it, `x` is used up."""
        given = self.normalise(norm, x, silu=True, in_place=not keep) if norm else x.settled()
        if not keep:
            x.take()
        weight, bias = self.weights.of_convolution(layer)
        return _features(convolve(layer, given.movedim(3, 1), weight, None), bias)

    def project(self, layer: Any, x: Features) -> Features:
        weight, bias = self.weights.of_convolution(layer, forms.as_matrix)
        if x.bias is not None:
            bias = torch.addmv(bias, weight.to(bias.dtype), x.bias)
        return Features(F.linear(x.tensor, weight), bias)

    def add(self, x: Features, skip: Features) -> Features:
        parts = x.tensor.flatten(1, 2), skip.tensor.flatten(1, 2), self._both_shifts(x, skip)
        total, moments = self.kernels.add_with_moments(*parts)
        return Features(total.view(x.tensor.shape), moments=moments)

    def attend(self, projections: Sequence[Any], x: Tensor) -> Tensor:
        matrices = [self.weights.of_convolution(layer, forms.as_matrix) for layer in projections]
        weight, bias = (torch.cat(parts).to(x.dtype) for parts in zip(*matrices, strict=True))
        tokens = x.flatten(1, 2)
        return attend(self.kernels, tokens, weight, bias, self.score_bytes).view(x.shape)

    def upsample(self, layer: Any, x: Features) -> Features:
        given = x.settled().movedim(3, 1)
        if layer.padding_mode != "zeros":
            doubled = F.interpolate(given, scale_factor=2.0, mode="nearest")
            weight, bias = self.weights.of_convolution(layer)
            return _features(convolve(layer, doubled, weight, None), bias)
        weight, bias = self.weights.of_convolution(layer, forms.transposed)
        return _features(F.conv_transpose2d(given, weight, stride=2, padding=1), bias)

    def downsample(self, layer: Any, x: Features) -> Features:
        weight, bias = self.weights.of_convolution(layer, forms.one_sided)
        return _features(F.conv2d(x.settled().movedim(3, 1), weight, stride=2, padding=1), bias)

    def convolve_frames(self, layer: Any, frames: Tensor) -> Features:
        weight, bias = self.weights.of_convolution(layer)
        result = convolve(layer, frames[None].movedim(4, 1), weight, None)
        return Features(result[0].movedim(0, 3).contiguous(), bias)

    def _shift(self, x: Features) -> Tensor:
        """Zeros stand for no bias, so that each kernel has one form to compile."""
        wide = torch.promote_types(x.tensor.dtype, torch.float32)
        return x.tensor.new_zeros(x.shape.channels, dtype=wide) if x.bias is None else x.bias

    def _both_shifts(self, x: Features, skip: Features) -> Tensor:
        return self._shift(x) if skip.bias is None else self._shift(x) + skip.bias


class VideoOperations(Operations):
    """For one call on videos, one at a time. Each passes through a few frames at a time."""

    @staticmethod
    def elements(stages: Sequence[Stage], given: Shape) -> int:
        *inputs, out = shapes(stages, given)
        pairs = list(zip(stages, inputs, strict=True))
        if given.items == 1:
            return max(s.footprint(shape) + shape.size for s, shape in pairs)
        # Frames wait at each stage that they were split for, and so count like its history.
        history = sum(s.history(shape._replace(items=1)) for s, shape in pairs)
        most = max(s.footprint(shape._replace(items=_step(s) + 2)) for s, shape in pairs)
        return given.size + history + most + out.size

    def run(self, stages: Sequence[Stage], x: Features) -> Features:
        shape, done, out = shapes(stages, x.shape)[-1], 0, None
        self._more_frames = x.shape.items > 1
        try:
            for self.first_frame, frames in ((True, x.tensor[:1]), (False, x.tensor[1:])):
                for piece in self._stream(stages, Features(frames, x.bias)) if len(frames) else ():
                    if not self._more_frames:
                        return piece
                    out = x.tensor.new_empty(shape) if out is None else out
                    out[done : (done := done + len(piece.tensor))] = piece.settled()
        finally:
            self.history = {}
        return Features(x.tensor if out is None else out)

    def _stream(self, stages: Sequence[Stage], x: Features) -> Iterator[Features]:
        for index, stage in enumerate(stages):
            if len(x.tensor) > _step(stage):
                for frames in x.tensor.split(_step(stage)):
                    yield from self._stream(stages[index:], Features(frames, x.bias))
                return
            self._host.check_cancelled()
            x = stage.forward(self, x)
        yield x

    def normalise(
        self, norm: Norm, x: Features, *, silu: bool = False, in_place: bool = False
    ) -> Tensor:
        return self.kernels.rms_norm(
            x.tensor, *self.weights.of_norm(norm), self._shift(x), silu=silu
        )

    def convolve(
        self, layer: Any, x: Features, norm: Norm | None = None, *, keep: bool = False
    ) -> Features:
        """Causal: each frame sees those before it, and zeros before the first."""
        past, count = layer.kernel_size[0] - 1, len(x.tensor)
        if past == 0 and norm is None:
            return self.project(layer, x)
        before = self.history.pop(layer, None)
        alone = before is None and count == 1
        frames = x.tensor.new_empty(count if alone else past + count, *x.shape[1:])
        start = len(frames) - count
        if start:
            known = 0 if before is None else len(before)
            frames[: start - known].zero_()
            if before is not None:
                frames[start - known : start] = before
            del before
        if norm is None:
            torch.add(x.tensor, self._shift(x), out=frames[start:])
        else:
            weights = self.weights.of_norm(norm)
            self.kernels.rms_norm(x.tensor, *weights, self._shift(x), silu=True, out=frames[start:])
        if not keep:
            x.take()
        if self._more_frames and past:
            self.history[layer] = frames if alone else frames[-past:].clone()
        if not alone:
            return self.convolve_frames(layer, frames)
        weight, bias = self.weights.of_convolution(layer, forms.last_frame)
        return _features(F.conv2d(frames.movedim(3, 1), weight, padding=layer.padding[1:]), bias)

    def add(self, x: Features, skip: Features) -> Features:
        parts = x.tensor.flatten(1, 2), skip.tensor.flatten(1, 2), self._both_shifts(x, skip)
        return Features(self.kernels.residual_add(*parts).view(x.tensor.shape))


def _step(stage: Stage) -> int:
    """The frames that a stage is given at a time."""
    return int(_FRAMES / max(float(stage.time_scale), 1))


def _features(maps: Tensor, bias: Tensor) -> Features:
    return Features(maps.movedim(1, 3).contiguous(), bias)
