"""Keeps each linear layer and RMS norm as one node of a trace, where patterns can find it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...ops.library import define


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = torch.promote_types(x.dtype, weight.dtype)
    return F.rms_norm(x.to(wide), weight.shape, weight.to(wide), eps).to(x.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


LINEAR = define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _linear)
RMS_NORM = define("rms_norm(Tensor x, Tensor weight, float eps) -> Tensor", _rms_norm)
#: What each mark that no pattern took is traced as, in the worker.
PLAIN: dict[Any, Any] = {LINEAR: _linear, RMS_NORM: _rms_norm}


def _mark_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    usual = input.ndim > 1 and weight.ndim == 2 and (bias is None or bias.ndim == 1)
    return LINEAR(input, weight, bias) if usual else None


def _mark_rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Any:
    if weight is None or not weight.ndim == len(normalized_shape) == 1:
        return None
    wide = torch.promote_types(input.dtype, torch.float32)
    return RMS_NORM(input, weight, torch.finfo(wide).eps if eps is None else eps)


_MARKS: dict[Any, Any] = {F.linear: _mark_linear, F.rms_norm: _mark_rms_norm}
_MARKS[torch.rms_norm] = _mark_rms_norm


class marking(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _MARKS[func](*args, **kwargs or {}) if func in _MARKS else None
        return func(*args, **kwargs or {}) if result is None else result
