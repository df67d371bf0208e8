"""Replays single convolution blocks, for steps that cannot be replayed whole."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.errors import summary
from ..base.status import Status
from ..regions.request import RunScope
from ..runtime.step import Step
from ..torchutil import compare
from ..torchutil.arguments import Arguments
from ..weights.inputs import Weights
from .steps import Capturer, calls_to_wait

_LARGEST_INPUT = 2**24  # elements; beyond it the GPU takes longer over a block than Python does
_MAX_BYTES = 2**29


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor

    def replay(self, inputs: tuple[Tensor, ...]) -> Tensor:
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        self.graph.replay()
        return self.output.clone()


class RewriteGraphs:
    """A block is known by its weights. Blocks share the buffers for their inputs and results."""

    def __init__(self, status: Status, capturer: Capturer) -> None:
        self._status, self._capturer = status, capturer
        self._graphs: dict[Hashable, _Graph] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        self._calls: Counter[Hashable] = Counter()
        self._failed_in: RunScope | None = None

    @property
    def bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def clear(self) -> None:
        """The device must be idle."""
        self._graphs, self._buffers, self._calls = {}, {}, Counter()

    def run(
        self, step: Step, forward: Callable[..., Tensor], arguments: Arguments, weights: Weights
    ) -> Tensor:
        """`forward` must be a pure function of its arguments and of the weights, which are held."""
        args, kwargs = arguments
        plain = all(type(arg) is Tensor and arg.is_cuda for arg in args) and args and not kwargs
        if not plain or args[0].numel() > _LARGEST_INPUT:
            return forward(*args, **kwargs)
        key = (weights.addresses, step.flags, *map(_form, args))
        if (graph := self._graphs.get(key)) is not None:
            return graph.replay(args)
        result = forward(*args)
        self._calls[key] += 1
        ready = self._calls[key] > calls_to_wait(step.host) and self.bytes < _MAX_BYTES
        if ready and self._failed_in is not step.scope:
            try:
                if step.host.memory.find_room(step.host.memory.step_bytes):
                    self._graphs[key] = self._capture(forward, args, result)
            except Exception as error:
                message = f"blocks run without CUDA graphs: the capture failed ({summary(error)})."
                self._status.say_once(message)
            if key not in self._graphs:
                self._failed_in = step.scope
        return result

    def _capture(
        self, forward: Callable[..., Tensor], args: tuple[Tensor, ...], expected: Tensor
    ) -> _Graph:
        *inputs, output = (self._buffer(*pair) for pair in enumerate([*args, expected]))

        def work(_: object) -> None:
            output.copy_(forward(*inputs))

        sibling = next((known.graph for known in self._graphs.values()), None)
        graph = _Graph(self._capturer.capture_pieces(work, sibling)[0], inputs, output)
        compare.compare(graph.replay(args), expected)
        return graph

    def _buffer(self, position: int, like: Tensor) -> Tensor:
        key = (position, _form(like))
        if key not in self._buffers:
            self._buffers[key] = torch.empty_like(like)
        return self._buffers[key]


def _form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, torch.is_inference_mode_enabled()
