"""Has the compile process build the kernels that a graph calls, so that no run waits for them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from .. import kernels
from ..kernels.quantised.gguf_blocks import BlockType
from ..ops import attention, int8
from ..ops.attention_backends import suits_own_kernel
from ..ops.fused import GEGLU, PROJECT_AND_ATTEND, QUANTISE, ROPE
from ..weights.formats import Fp8, Gguf, Route, Weight
from .passes.nodes import value
from .symbols import meaning

_KERNELS = {GEGLU: "geglu", ROPE: "rope", QUANTISE: "quantise"}
_RANKS = (0, 16, 256)  # each form of the kernel that adds a LoRA
_Calls = Iterator[tuple[str, Sequence[Any]]]


def unpacked_forms(weights: Sequence[Weight]) -> list[tuple[Any, ...]]:
    """No graph shows which formats are unpacked for it. This does, in a form that suits JSON."""
    forms: set[tuple[Any, ...]] = set()
    for weight in weights:
        if isinstance(weight, Gguf):
            forms.add((weight.kind.name, weight.data.shape[1], weight.work, weight.dtype))
        elif isinstance(weight, Fp8) and weight.route is Route.UNPACKED:
            forms.add(("", 16, weight.data.dtype, weight.dtype))
    return sorted((*form[:2], *(str(t).removeprefix("torch.") for t in form[2:])) for form in forms)


def rehearse(
    graph: fx.Graph, device: torch.device, folder: Path, unpacked: Sequence[Sequence[Any]]
) -> None:
    """No kernel's form follows a size, so a few zeros do. A run reports whatever fails here."""
    if device.type != "cuda":
        return
    with suppress(Exception):
        calls = [call for node in graph.nodes for call in _calls(node, device)]
        calls += [call for form in unpacked for call in _unpackings(device, *form)]
        loaded = kernels.load(device, folder) if calls else None
        for name, arguments in calls:
            with suppress(Exception):
                getattr(loaded, name)(*arguments)


def _calls(node: fx.Node, device: torch.device) -> _Calls:
    if node.target in _KERNELS:
        yield _KERNELS[node.target], fx.node.map_arg(node.args, _zeros)
    elif node.target in (attention.OPERATOR, PROJECT_AND_ATTEND):
        heads = _zeros(node)
        if suits_own_kernel(heads, heads, heads):
            yield "attend", [*[heads.transpose(1, 2)] * 3, 1.0]
    elif node.target is int8.FUSED:
        arguments: Any = fx.node.map_arg(node.args, _few_zeros)
        rows, layers = int8.arguments_of(*arguments)
        if rows.suit_kernel(layers.group):
            yield "int8_rows", (rows, layers.group)
            given = kernels.references().int8_rows(rows, 0)
            capability = torch.cuda.get_device_capability(device)
            for few in (False, True):
                for tiling in int8.tilings(capability, few_rows=few):
                    yield "int8_product", (*given, *layers.each()[0], rows.x.dtype, tiling)


def _unpackings(device: torch.device, name: str, width: int, *types: str) -> _Calls:
    work, dtype = (getattr(torch, kind) for kind in types)
    data = torch.zeros(16, width, dtype=torch.uint8, device=device)
    if not name:
        yield "widen", (data.view(work), data.new_ones((), dtype=torch.float32), dtype)
        return
    for rank in _RANKS:
        shapes = (16, rank), (rank, BlockType[name].width(data))
        factors = [data.new_zeros(shape, dtype=dtype) if rank else None for shape in shapes]
        yield "unpack", (data, BlockType[name], work, *factors, dtype)


def _few_zeros(node: fx.Node) -> Tensor:
    """Of a weight, only its first rows."""
    like = value(node)
    if like.dtype != torch.int8:
        return _zeros(node)
    return torch.zeros(len(like) % 16 + 16, like.shape[1], dtype=like.dtype, device=like.device)


def _zeros(node: fx.Node) -> Tensor:
    like = value(node)
    sizes = [_fixed(size) for size in like.shape]
    return torch.zeros(sizes, dtype=like.dtype, device=like.device)


def _fixed(size: Any) -> int:
    found = meaning(size)
    return found if isinstance(found, int) else 2
