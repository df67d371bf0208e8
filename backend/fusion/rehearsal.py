"""Has the compile process build the kernels that a graph calls, so that no run waits for them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from .. import attention, kernels
from ..compiler.nodes import value
from ..compiler.symbols import meaning
from .operators import GEGLU, PROJECT_AND_ATTEND, QUANTISE, ROPE

_KERNELS = {GEGLU: "geglu", ROPE: "rope", QUANTISE: "quantise"}


def rehearse(graph: fx.Graph, device: torch.device, folder: Path) -> None:
    """No kernel's form follows a size, so a few zeros do. A run reports whatever fails here."""
    calls: list[tuple[str, Any]] = []
    with suppress(Exception):
        for node in graph.nodes if device.type == "cuda" else ():
            if node.target in _KERNELS:
                calls.append((_KERNELS[node.target], fx.node.map_arg(node.args, _zeros)))
            elif node.target in (attention.OPERATOR, PROJECT_AND_ATTEND):
                heads = _zeros(node)
                if attention.suits_own_kernel(heads, heads, heads):
                    calls.append(("attend", [*[heads.transpose(1, 2)] * 3, 1.0]))
        loaded = kernels.load(device, folder) if calls else None
        for name, arguments in calls:
            getattr(loaded, name)(*arguments)


def _zeros(node: fx.Node) -> Tensor:
    like = value(node)
    sizes = [_fixed(size) for size in like.shape]
    return torch.zeros(sizes, dtype=like.dtype, device=like.device)


def _fixed(size: Any) -> int:
    found = meaning(size)
    return found if isinstance(found, int) else 2
