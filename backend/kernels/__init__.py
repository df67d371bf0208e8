"""Warmstart's own kernels. `reference` says what each computes; channels are always innermost.

Convolutions and plain 16-bit products have none, since cuDNN and cuBLAS were as fast on nearly
every shape. Test a kernel on a GPU too: Triton's interpreter ran one right that 3.6 miscompiled.
"""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.errors import Unsupported, summary
from ..torchutil import toolchain
from . import reference, sparse_reference
from .binaries import Form
from .launch import Launcher, Rehearsal
from .library import Library, target_of
from .quantised import gguf_blocks, rounding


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
    rope_in_place: Callable[..., None]
    attend: Callable[..., Tensor]
    quantise: Callable[..., tuple[Tensor, Tensor]]
    int8_rows: Callable[..., tuple[Tensor, Tensor]]
    int8_product: Callable[..., Tensor]
    widen: Callable[..., Tensor]
    unpack: Callable[..., Tensor]
    nearest: Callable[..., Tensor]
    arrange: Callable[..., tuple[Any, Tensor]]
    attend_blocks: Callable[..., None]


_MODULES = {  # the others have a module of their name beside this one
    "rope_in_place": "rope",
    **dict.fromkeys(("gather_moments", "add_with_moments"), "group_norm"),
    **dict.fromkeys(("nearest", "arrange", "attend_blocks"), "sparse"),
    **{n: f"quantised.{n}" for n in ("quantise", "int8_rows", "int8_product", "widen", "unpack")},
}


@functools.cache
def references() -> Kernels:
    found = vars(gguf_blocks) | vars(rounding) | vars(sparse_reference) | vars(reference)
    return Kernels(*(found[name] for name in Kernels._fields))


def launched_by(launcher: Launcher) -> Kernels:
    return Kernels(*(functools.partial(_call, name, launcher) for name in Kernels._fields))


def forms_for(use: Callable[[Kernels], object]) -> list[Form]:
    """Those that `use` would launch. The kernels that it is given leave their results unwritten."""
    rehearsal = Rehearsal()
    use(launched_by(rehearsal))
    return rehearsal.forms


def load(device: torch.device, folder: Path | None = None) -> Kernels:
    """On a GPU, kernels that wait for each form's build and keep it in `folder`."""
    if device.type == "cpu":
        return references()
    if lack := toolchain.missing_for_kernels(device):
        raise Unsupported(lack)
    library = Library(target_of(device), folder)
    return launched_by(Launcher(functools.partial(library.load, device=device)))


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    return _function(name)(*args, **kwargs)


@functools.cache
def _function(name: str) -> Any:
    """Its module is imported on first use, since Triton then reads the kernel's source."""
    try:
        module = importlib.import_module(f".{_MODULES.get(name, name)}", __name__)
    except Exception as error:
        raise Unsupported(f"Triton does not work here ({summary(error)})") from error
    return getattr(module, name)
