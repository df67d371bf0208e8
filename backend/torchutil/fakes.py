"""Runs code on a trace's fake tensors without adding it to the graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import modules


@contextmanager
def unrecorded() -> Iterator[None]:
    # It brings in sympy, which only a process that traces should pay for.
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    with disable_proxy_modes_tracing():
        yield


@contextmanager
def with_weights(root: nn.Module, like: Tensor) -> Iterator[None]:
    """Its meta tensors become fake ones on the device of `like`. A host widens 8-bit floats."""
    places: list[tuple[dict[str, Any], str, Tensor]] = [
        (table, name, value)
        for module in root.modules()
        for table in (vars(module), *modules.tables(module))
        for name, value in table.items()
        if type(value) is Tensor
    ]
    try:
        for table, name, meta in places:
            dtype = (
                like.dtype if meta.dtype.is_floating_point and meta.itemsize == 1 else meta.dtype
            )
            table[name] = torch.empty(meta.shape, dtype=dtype, device=like.device)
        yield
    finally:
        for table, name, meta in places:
            table[name] = meta
