"""A whole step as one graph, for a step that runs nobody else's code."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..guards.provenance import Provenance
from ..guards.recorder import Recorder
from ..host import Host
from ..torchutil import compare, devices
from ..torchutil.arguments import Arguments, Call, form_of_tensor
from .cache import Graph, GraphCache, Outcome, Shape, any_changed

_WHOLE = "the whole step"


@dataclass(eq=False)
class StepGraph(Graph):
    inputs: list[Tensor]
    output: Call
    guards: list[Provenance]  # the state that its Python read
    notes: Any

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        self.pieces[0].replay()
        results = [tensor.clone() for tensor in self.output.tensors]  # the next replay reuses them
        return self.output.with_tensors(results).rebuild()


def find(cache: GraphCache, key: Hashable) -> StepGraph | None:
    if (shape := cache.find(key)) is None or _WHOLE not in shape.graphs:
        return None
    if any_changed(shape.graphs[_WHOLE].guards):
        shape.steps = 0
        cache.drop(shape, _WHOLE)
    return shape.graphs.get(_WHOLE)


class Repeat(NamedTuple):
    """The step once more, for a capture."""

    launch: Callable[[Arguments], Any]
    provenances: set[Provenance]  # `launch` adds those of the blocks that it runs
    notes: object  # for the graph to keep
    #: The blocks need it, so no thread that is held for the capture may have it.
    lock: AbstractContextManager[object]


@contextmanager
def unrecorded() -> Iterator[None]:
    """For code that brings its own guards to a capture, which takes half as long this way."""
    recording = sys.gettrace()
    sys.settrace(lambda *_: None)  # with None, Python would instrument all code anew each time
    try:
        yield
    finally:
        sys.settrace(recording)


class StepCapture:
    def __init__(self, cache: GraphCache, shape: Shape, repeat: Repeat, host: Host) -> None:
        self._cache, self._shape, self._repeat, self._host = cache, shape, repeat, host
        self._recorder = Recorder(host)

    def after(self, call: Call, result: Any) -> Outcome:
        """Just after a real step with these arguments. The first replay must give its result."""
        cache, host = self._cache, self._host
        with ExitStack() as stack:
            stack.enter_context(self._repeat.lock)
            if cache.takes_memory(self._shape):
                devices.synchronize(host.device)  # memory that is in use cannot be returned
                devices.empty_cache(host.device)  # a step's memory is about to be taken again
                stack.enter_context(cache.counting_memory(host))
            make = partial(self._make, call, result)
            return cache.add(self._shape, _WHOLE, make, host, what="steps", guards=self._guards)

    def _make(self, call: Call, result: Any) -> StepGraph:
        output, count = Call(result), len(call.tensors)
        forms = (form_of_tensor(torch.empty_like(x)) for x in (*call.tensors, *output.tensors))
        statics = [self._cache.statics.at(*pair) for pair in enumerate(forms)]
        inputs, output = statics[:count], output.with_tensors(statics[count:])
        pieces = self._cache.capture(lambda _: self._record(call, inputs, output))
        graph = StepGraph(pieces, inputs, output, self._guards(), self._repeat.notes)
        compare.compare(graph.replay(call.tensors), result)
        return graph

    def _record(self, call: Call, inputs: list[Tensor], output: Call) -> None:
        arguments = call.rebuild_sealed(inputs, (), self._recorder.refusals)
        result = Call(self._recorder.call(self._repeat.launch, arguments))
        for static, tensor in zip(output.tensors, result.tensors, strict=True):
            static.copy_(tensor)

    def _guards(self) -> list[Provenance]:
        return [self._recorder.provenance(), *self._repeat.provenances]
