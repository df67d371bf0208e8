"""Traces a block as a pure function of its inputs and its weights, with symbolic sizes."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.errors import Unsupported
from ...base.watch import Watch
from ...model.structure import watch_state
from ...ops import attention, callouts
from ...threads import slices
from ...torchutil.arguments import Call, in_words
from ...torchutil.values import containers_in
from .. import serialize
from ..passes import layer_calls
from ..passes.marks import marking
from ..passes.patterns import fuse
from ..size_guards import meaning
from ..symbols import Symbols
from ..trace_input import TraceInput

_ON_DATA = (
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "GuardOnDataDependentSymNode",
)


@dataclass(frozen=True)
class Trace:
    task: dict[str, Any]  # what a worker needs, ready for JSON
    guards: str  # on `Call.sizes()`
    size_arguments: list[int]  # which of `Call.sizes()` the compiled code takes, before the tensors
    mutated: list[int]  # which of `Call.tensors` it writes to
    output: Any  # the template of the result


def trace(source: TraceInput) -> Trace:
    """Integer arguments and sizes above 1 become symbols, so a batch of one needs its own trace."""
    call, layouts = source.call, source.layouts  # of the call's tensors, then the weights
    host, recorder = source.host, source.recorder
    first_weight = len(call.tensors)
    found: dict[str, Any] = {}

    def pure(*inputs: Any) -> list[Tensor]:
        ints, tensors = inputs[: len(call.ints)], inputs[len(call.ints) :]
        twin = source.twin(tensors[first_weight:])
        args, kwargs = call.rebuild_sealed(tensors, ints, recorder.refusals)
        state, arguments = watch_state(twin), Watch(containers_in((args, kwargs)))
        given, before = Call((args, kwargs)), [tensor._version for tensor in tensors]
        splitting = callouts.tracing((args, kwargs))
        with attention.redirected(), splitting, host.code.tracing(), marking():
            result = Call(recorder.call(twin.forward, *args, **kwargs))
        mutated = [i for i, tensor in enumerate(tensors) if tensor._version != before[i]]
        if state.changed() or any(index >= first_weight for index in mutated):
            raise Unsupported("it keeps state between calls")
        if arguments.changed() or not given.is_like(Call((args, kwargs))):
            raise Unsupported("it changes a list, a dictionary or an object that it is given")
        found.update(mutated=mutated, output=_storable(result))
        return result.tensors

    # Inference tensors have no version counter, which is how writes are noticed.
    with torch.inference_mode(False), torch.no_grad():
        symbols = Symbols()
        ints = [symbols.size(value) for value in call.ints]
        shapes = [[symbols.size(s) if s > 1 else s for s in t.shape] for t in call.tensors]
        shapes += source.weight_shapes
        fakes = [
            symbols.tensor(shape, layout.order, layout.dtype, layout.device)
            for shape, layout in zip(shapes, layouts, strict=True)
        ]
        try:
            graph = symbols.trace(pure, [*ints, *fakes], host.code.decompositions()).graph
        except RuntimeError as error:
            if type(error).__name__ not in _ON_DATA:
                raise
            raise Unsupported("what it does depends on the values in a tensor") from None
        serialize.require_pure(graph, host.device)  # before unused nodes are removed
        layer_calls.keep_in_order(graph)
        slices.pause_point()
        fuse(graph, source.fusions)
        slices.pause_point()

    positions: dict[str, int] = {}
    for index, size in enumerate(symbols.sizes):
        if isinstance(name := meaning(size), str):
            positions.setdefault(name, index)
    examples = call.sizes()
    task = {
        "device": str(host.device),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "whole_rows": "norms" in source.fusions,
        "symbols": [[name, examples[index]] for name, index in positions.items()],
        "ints": [meaning(value) for value in ints],
        "tensors": [
            {
                "sizes": [meaning(size) for size in shape],
                "order": layout.order,
                "dtype": str(layout.dtype).removeprefix("torch."),
            }
            for shape, layout in zip(shapes, layouts, strict=True)
        ],
        "unpacked": source.unpacked,
        "nodes": serialize.encode(graph),
    }
    return Trace(task, symbols.guards(), list(positions.values()), **found)


def _storable(result: Call) -> Any:
    """Text is not, since it may be a secret."""
    try:
        if result.tensors and not result.hidden and "text#" not in in_words(result.template):
            return json.loads(json.dumps(result.template))
    except TypeError:
        pass
    raise Unsupported("it returns something other than tensors")
