"""Tells whether a trace or a compile failed because torch has changed, by trying a trivial one."""

from contextlib import suppress
from typing import Any

import torch

from ..torchutil import internals
from . import serialize

_SIZE = 2


def blame_torch(error: BaseException, compiling_for: torch.device | None = None) -> str | None:
    """The reason to give in place of `error`, if no block at all could have done better."""
    if isinstance(error, internals.CHANGES):
        with suppress(Exception):  # such as a missing compiler, which is not torch's doing
            return internals.failure_of(lambda: _try(compiling_for))
    return None


def _try(device: torch.device | None) -> None:
    from .tracing.trace import Symbols

    with torch.inference_mode(False), torch.no_grad():
        symbols = Symbols()
        x = symbols.tensor([symbols.size(_SIZE)], [0], torch.float32, torch.device("cpu"))
        nodes = serialize.encode(symbols.trace(lambda x: [x + x], [x]).graph)
        symbols.guards()
    if device is not None:
        _compile(nodes, device)


def _compile(nodes: list[dict[str, Any]], device: torch.device) -> None:
    from . import inductor

    task = {
        "device": str(device), "deterministic": False, "whole_rows": True, "kernel_folder": "",
        "symbols": [], "ints": [], "unpacked": [], "nodes": nodes,
        "tensors": [{"sizes": [_SIZE], "order": [0], "dtype": "float32"}],
    }  # fmt: skip
    try:
        inductor.build(task, inductor.record_tuning())
    except Exception as error:
        raise getattr(error, "inner_exception", error) from None
