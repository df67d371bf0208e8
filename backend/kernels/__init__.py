"""Channels-last kernels for convolution blocks. Their tensors are (samples, rows, channels)."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import toolchain
from ..errors import Unsupported, summary
from . import reference


class Kernels(NamedTuple):
    group_norm: Callable[..., Tensor]
    gather_moments: Callable[..., Tensor]
    add_with_moments: Callable[..., tuple[Tensor, Tensor]]
    residual_add: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    softmax: Callable[..., tuple[Tensor, Tensor]]


def load(device: torch.device, cache: Path | None = None) -> Kernels:
    """Triton kernels on a GPU, with binaries kept in `cache`; their references on a CPU."""
    if device.type == "cpu":
        return Kernels(*(getattr(reference, name) for name in Kernels._fields))
    if lack := toolchain.missing_for_kernels(device):
        raise Unsupported(lack)
    try:
        from .group_norm import add_with_moments, gather_moments, group_norm
        from .launch import Launcher
        from .residual_add import residual_add
        from .rms_norm import rms_norm
        from .softmax import softmax

        launcher = Launcher(cache)
        probe = torch.zeros(1, 1, 32, dtype=torch.float16, device=device)
        residual_add(launcher, probe, probe, probe[0, 0])
    except Exception as error:
        raise Unsupported(f"Triton does not work here ({summary(error)})") from error
    functions: list[Callable[..., Any]] = [
        group_norm, gather_moments, add_with_moments, residual_add, rms_norm, softmax
    ]  # fmt: skip
    return Kernels(*(partial(function, launcher) for function in functions))
