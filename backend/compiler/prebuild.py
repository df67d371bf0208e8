"""Has the worker that compiles a graph also build the kernels that the graph calls.

Any form that this misses is ordered by the first run that needs it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from .. import kernels
from ..kernels.library import Library, target_of
from ..kernels.quantised.gguf_blocks import BlockType
from ..kernels.quantised.rounding import Rows
from ..ops import feed_forward, int8
from ..ops.fused import GEGLU, QUANTISE, ROPE, ROPE_IN_PLACE
from ..weights.formats import Fp8, Gguf, Patched, Route, Weight
from .passes.fx_nodes import value
from .size_guards import meaning

_KERNELS = {GEGLU: "geglu", ROPE: "rope", ROPE_IN_PLACE: "rope_in_place", QUANTISE: "quantise"}
_RANKS = (0, 16, 256)  # each form of the kernel that adds a LoRA
_SIZES = (2, 32)  # for each symbol; with samples and tokens, the second makes many rows
_on_cpu = partial(torch.empty, device="cpu")
_Calls = Iterator[tuple[str, Sequence[Any]]]


def unpacked_forms(weights: Sequence[Weight]) -> list[tuple[Any, ...]]:
    """No graph shows which formats are unpacked for it. This does, in a form that suits JSON."""
    forms: set[tuple[Any, ...]] = set()
    for weight in (it.base if isinstance(it, Patched) else it for it in weights):
        if isinstance(weight, Gguf):
            forms.add((weight.kind.name, weight.data.shape[1], weight.work, weight.dtype))
        elif isinstance(weight, Fp8) and weight.route is Route.UNPACKED:
            forms.add(("", 16, weight.data.dtype, weight.dtype))
    return sorted((*form[:2], *(str(t).removeprefix("torch.") for t in form[2:])) for form in forms)


def build_kernels(
    graph: fx.Graph, device: torch.device, folder: Path, unpacked: Sequence[Sequence[Any]]
) -> None:
    """It needs no GPU: the calls are rehearsed on the CPU. A run reports whatever fails here."""
    if device.type != "cuda":
        return
    with suppress(Exception):
        calls = [call for node in graph.nodes for call in _calls(node, device)]
        calls += [call for form in unpacked for call in _unpackings(*form)]
        rehearsals = (kernels.forms_for(methodcaller(name, *given)) for name, given in calls)
        Library(target_of(device), folder).build(chain.from_iterable(rehearsals))


def _calls(node: fx.Node, device: torch.device) -> _Calls:
    if node.target in _KERNELS:
        for size in _SIZES:
            yield _KERNELS[node.target], _examples(node, size)
    elif node.target is int8.FUSED:
        yield from _int8_calls(*int8.arguments_of(*_examples(node)), device)
    elif node.target is feed_forward.OPERATOR:
        rows, layers = feed_forward.arguments_of(*_examples(node))
        results = [_on_cpu(2, len(weight), dtype=rows.x.dtype) for weight in layers.first.weights]
        yield from _int8_calls(rows, layers.first, device)
        yield from _int8_calls(layers.hidden(results), layers.last, device)


def _int8_calls(rows: Rows, layers: int8.Layers, device: torch.device) -> _Calls:
    if rows.suit_kernel(layers.group):
        yield "int8_rows", (rows, layers.group)
        given = _on_cpu(2, rows.width, dtype=torch.int8), _on_cpu(2, 1)
        capability = torch.cuda.get_device_capability(device)
        for few in (False, True):
            for tiling in int8.tilings(capability, few_rows=few):
                for layer in layers.each():
                    yield "int8_product", (*given, *layer, rows.x.dtype, tiling)


def _examples(node: fx.Node, size: int = _SIZES[0]) -> Any:
    return fx.node.map_arg(node.args, partial(_empty, size=size))


def _unpackings(name: str, width: int, *types: str) -> _Calls:
    work, dtype = (getattr(torch, kind) for kind in types)
    data = _on_cpu(16, width, dtype=torch.uint8)
    if not name:
        yield "widen", (data.view(work), _on_cpu(()), dtype)
        return
    for rank in _RANKS:
        shapes = (16, rank), (rank, BlockType[name].width(data))
        factors = [_on_cpu(shape, dtype=dtype) if rank else None for shape in shapes]
        yield "unpack", (data, BlockType[name], work, *factors, dtype)


def _empty(node: fx.Node, size: int) -> Tensor:
    """Nothing writes to it, so even a weight takes no RAM."""
    like = value(node)
    sizes = (found if isinstance(found, int) else size for found in map(meaning, like.shape))
    return _on_cpu(list(sizes), dtype=like.dtype)
