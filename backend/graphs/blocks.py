"""Replays single blocks, for steps that run other people's code and so cannot be replayed whole.

A block is a row of CUDA graphs with its callouts between them. All that passes from one graph to
the next lives in buffers of ours, which blocks of one shape share.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.errors import Unsupported, summary
from ..base.status import Status
from ..ops import callouts
from ..regions.request import RunScope
from ..regions.variant import Variant
from ..runtime.step import Step
from ..torchutil import compare
from ..torchutil.arguments import fill
from ..torchutil.modules import copy_all
from ..weights.inputs import Weights
from .buffers import Buffers
from .rewrites import RewriteGraphs
from .steps import Capturer, calls_to_wait

_LARGEST_INPUT = 2**23  # elements; beyond it the GPU takes longer over a block than Python does
_MAX_SHAPES = 12  # SD1.5 has four, for each batch that CFG or PAG makes


class _Stop(NamedTuple):
    """A callout between two graphs."""

    site: str
    arguments: list[Tensor]
    numbers: list[int]
    results: list[Tensor]
    inputs: list[int | None]  # for each argument, which input of the block it is, if any


class _Row(NamedTuple):
    graphs: list[torch.cuda.CUDAGraph]
    stops: list[_Stop]
    outputs: Sequence[Tensor]


@dataclass
class _Shape:
    """What the blocks that run one variant at one size share. Each is known by its weights."""

    buffers: Buffers
    inputs: list[Tensor] = field(default_factory=list)
    rows: dict[tuple[int, ...], _Row] = field(default_factory=dict)
    calls: Counter[Hashable] = field(default_factory=Counter)
    failed_in: RunScope | None = None


class BlockGraphs:
    def __init__(self, status: Status, capturer: Capturer) -> None:
        self._status, self._capturer = status, capturer
        self._shapes: dict[Hashable, _Shape] = {}
        self._replaying = False
        self.rewrites = RewriteGraphs(status, capturer)

    @property
    def sizes(self) -> list[int]:
        """The bytes kept for each shape that has graphs, and for the convolution blocks."""
        sizes = [shape.buffers.bytes for shape in self._shapes.values() if shape.rows]
        return sizes + [size for size in [self.rewrites.bytes] if size]

    def release(self) -> None:
        with self._capturer.dropping_graphs(bool(self.sizes)):
            self._shapes = {}
            self.rewrites.clear()

    def run(
        self,
        step: Step,
        variant: Variant,
        sizes: tuple[int, ...],
        inputs: list[Tensor],
        weights: Weights,
    ) -> Any:
        """As `variant.execute`. The weights must be held, and the code must write to no input."""
        # A patch may call another block, whose graphs would overwrite this one's buffers.
        usable = not self._replaying and inputs[0].numel() <= _LARGEST_INPUT
        if not (usable and variant.scopes) or variant.manifest is None:
            return variant.execute(sizes, [*inputs, *weights.tensors])
        key = (variant, sizes, step.options, torch.is_inference_mode_enabled())
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) >= _MAX_SHAPES:
                self.release()
            shape = self._shapes[key] = _Shape(Buffers(step.host.device))
        row = shape.rows.get(weights.addresses)
        if row is None and shape.failed_in is not step.scope:
            caller = weights.addresses, threading.get_ident()  # cuDNN's plans are a thread's own
            shape.calls[caller] += 1
            if shape.calls[caller] > calls_to_wait(step.host):
                row = self._try_capture(step, shape, variant, sizes, inputs, weights)
        if row is None:
            return variant.execute(sizes, [*inputs, *weights.tensors])
        step.counts["block_replays"] += 1
        self._replaying = True
        try:
            return fill(variant.manifest["output"], _replay(row, shape.inputs, inputs))
        finally:
            self._replaying = False

    def _try_capture(
        self,
        step: Step,
        shape: _Shape,
        variant: Variant,
        sizes: tuple[int, ...],
        inputs: list[Tensor],
        weights: Weights,
    ) -> _Row | None:
        def launch() -> Sequence[Tensor]:
            return variant.launch(sizes, [*shape.inputs, *weights.tensors])

        try:
            if shape.rows:
                row = self._capture(shape, variant, launch)
            elif step.host.memory.find_room(step.host.memory.step_bytes):
                with callouts.rehearsing():
                    row = self._capture_first(shape, variant, launch, inputs)
            else:
                shape.failed_in = step.scope
                return None
        except Exception as error:
            message = f"blocks run without CUDA graphs: the capture failed ({summary(error)})."
            self._status.say_once(message)
            shape.failed_in = step.scope
            if not shape.rows:
                shape.buffers, shape.inputs = Buffers(step.host.device), []
            return None
        shape.rows[weights.addresses] = row
        return row

    def _capture_first(
        self,
        shape: _Shape,
        variant: Variant,
        launch: Callable[[], Sequence[Tensor]],
        inputs: list[Tensor],
    ) -> _Row:
        """Makes the buffers in an ordinary pass, and checks the first replay against that."""
        if any(tensor.device != inputs[0].device or not tensor.is_cuda for tensor in inputs):
            raise Unsupported("an input is not on the GPU")
        shape.inputs = [_same_strides(tensor) for tensor in inputs]

        def answer(site: str, arguments: Any, numbers: list[int], results: list[Tensor]) -> None:
            copy_all(list(zip(results, callouts.call_out(site, arguments, numbers), strict=True)))

        with shape.buffers.serving(variant.scopes, answer):
            outputs = launch()
        expected = [tensor.clone() for tensor in outputs]
        for tensor in outputs:
            tensor.zero_()
        row = self._capture(shape, variant, launch)
        compare.compare(_replay(row, shape.inputs, inputs), expected)
        return row

    def _capture(
        self, shape: _Shape, variant: Variant, launch: Callable[[], Sequence[Tensor]]
    ) -> _Row:
        stops: list[_Stop] = []
        outputs: list[Tensor] = []

        def which_input(tensor: Tensor) -> int | None:
            return next(
                (i for i, known in enumerate(shape.inputs) if tensor.is_set_to(known)), None
            )

        def work(cut: Callable[[], None]) -> None:
            def stop(site: str, arguments: Any, numbers: list[int], results: list[Tensor]) -> None:
                stops.append(
                    _Stop(site, arguments, numbers, results, [*map(which_input, arguments)])
                )
                cut()

            with shape.buffers.serving(variant.scopes, stop):
                outputs.extend(launch())

        rows = (row for other in self._shapes.values() for row in other.rows.values())
        sibling = next((row.graphs[0] for row in rows), None)
        return _Row(self._capturer.capture_pieces(work, sibling), stops, outputs)


def _replay(row: _Row, static_inputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    for static, tensor in zip(static_inputs, inputs, strict=True):
        static.copy_(tensor)
    for graph, stop in zip(row.graphs, row.stops, strict=False):
        graph.replay()
        # A patch may keep what it is given, or write to the block's own input.
        arguments = [
            tensor.clone() if index is None else inputs[index]
            for tensor, index in zip(stop.arguments, stop.inputs, strict=True)
        ]
        results = callouts.call_out(stop.site, arguments, stop.numbers)
        for static, tensor in zip(stop.results, results, strict=True):
            static.copy_(tensor)
    row.graphs[-1].replay()
    return [tensor.clone() for tensor in row.outputs]


def _same_strides(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
