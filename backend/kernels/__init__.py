"""Warmstart's own kernels. `reference` says what each computes; channels are always innermost.

Convolutions and plain 16-bit products have none, since cuDNN and cuBLAS were as fast on nearly
every shape. Test a kernel on a GPU too: Triton's interpreter ran one right that 3.6 miscompiled.
"""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..base.errors import Unsupported, summary
from ..torchutil import toolchain
from . import reference
from .quantised import gguf_blocks, rounding

if TYPE_CHECKING:
    from .launch import Launcher


class Kernels(NamedTuple):
    group_norm: Callable[..., Tensor]
    gather_moments: Callable[..., Tensor]
    add_with_moments: Callable[..., tuple[Tensor, Tensor]]
    residual_add: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    softmax: Callable[..., tuple[Tensor, Tensor]]
    silu_linear: Callable[..., Tensor]
    geglu: Callable[..., Tensor]
    rope: Callable[..., Tensor]
    attend: Callable[..., Tensor]
    quantise: Callable[..., tuple[Tensor, Tensor]]
    int8_rows: Callable[..., tuple[Tensor, Tensor]]
    int8_product: Callable[..., Tensor]
    widen: Callable[..., Tensor]
    unpack: Callable[..., Tensor]


_MODULES = {  # the others have a module of their name beside this one
    **dict.fromkeys(("gather_moments", "add_with_moments"), "group_norm"),
    **{n: f"quantised.{n}" for n in ("quantise", "int8_rows", "int8_product", "widen", "unpack")},
}


@functools.cache
def references() -> Kernels:
    found = vars(gguf_blocks) | vars(rounding) | vars(reference)
    return Kernels(*(found[name] for name in Kernels._fields))


def launched_by(launcher: "Launcher") -> Kernels:
    return Kernels(*(functools.partial(_function(name), launcher) for name in Kernels._fields))


def load(device: torch.device, cache: Path | None = None) -> Kernels:
    """Triton kernels on a GPU, with binaries kept in `cache`; their references on a CPU."""
    if device.type == "cpu":
        return references()
    if lack := toolchain.missing_for_kernels(device):
        raise Unsupported(lack)
    try:
        from .launch import Launcher

        found = launched_by(Launcher(cache))
        probe = torch.zeros(1, 1, 32, dtype=torch.float16, device=device)
        found.residual_add(probe, probe, probe[0, 0])
    except Exception as error:
        raise Unsupported(f"Triton does not work here ({summary(error)})") from error
    return found


def _function(name: str) -> Any:
    return getattr(importlib.import_module(f".{_MODULES.get(name, name)}", __name__), name)
