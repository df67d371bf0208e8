"""A whole step as work for the graph cache. It is captured only where launches take the time."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from ..guards.provenance import Provenance, Together
from ..guards.recorder import Recorder
from ..host import Host
from ..torchutil import devices
from ..torchutil.arguments import Arguments, Call
from .buffers import Buffers
from .cache import Graph, Payoff, Work, copy_result
from .pacing import Pacer

_LONGEST_STEP = 0.5  # seconds; a replay cannot be cancelled
# A capture costs about three steps. It is made at once if steps are short or Python takes nearly
# all of their time. Otherwise a graph only closes the gaps between kernels and between steps, a
# few percent, so it waits for a shape that stays in use.
_SHORT_STEP = 0.05  # seconds
_LAUNCH_BOUND, _GPU_BOUND = 0.9, 0.1  # Python's share of the step's time


def judge(launching: float, total: float) -> Payoff:
    """From the seconds that Python spent on a step's launches, and those until it was ready."""
    launch_bound = launching >= _LAUNCH_BOUND * total
    if total > _LONGEST_STEP:
        return Payoff.UNKNOWN if launch_bound else Payoff.NEVER
    if launching < _GPU_BOUND * total:
        return Payoff.NEVER
    return Payoff.NOW if launch_bound or total <= _SHORT_STEP else Payoff.LATER


class Repeat(NamedTuple):
    """The step once more, for a capture."""

    launch: Callable[[Arguments], Any]
    provenances: set[Provenance]  # `launch` adds those of the blocks that it runs
    notes: object  # for the graph to keep


class StepWork(Work):
    name = "steps"

    def __init__(
        self,
        launch: Callable[[], Any],
        repeat: Repeat,
        call: Call,
        host: Host,
        pacer: Pacer,
        lock: AbstractContextManager[object],
    ) -> None:
        """The blocks need `lock`, so no thread that is held for the capture may have it."""
        super().__init__(lambda *_: launch(), share=1.0)
        self._repeat, self._call, self._host, self._pacer = repeat, call, host, pacer
        self._lock = lock
        self._recorder: Recorder | None = None

    def trial(self, inputs: Sequence[Tensor]) -> tuple[Any, Payoff]:
        self._pacer.drain()
        waited, started = self._pacer.waited, time.perf_counter()
        result = self.function()
        launching = time.perf_counter() - started - (self._pacer.waited - waited)
        self._pacer.drain()
        return result, judge(launching, time.perf_counter() - started)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with self._lock:
            devices.synchronize(self._host.device)  # memory that is in use cannot be returned
            devices.empty_cache(self._host.device)  # a step's memory is about to be taken again
            self._recorder = Recorder(self._host)
            yield

    def record(self, graph: Graph, buffers: Buffers, cut: Callable[[], None]) -> None:
        assert self._recorder is not None
        graph.notes = self._repeat.notes
        arguments = self._call.rebuild_sealed(graph.inputs, (), self._recorder.refusals)
        copy_result(self._recorder.call(self._repeat.launch, arguments), graph)

    def guards(self) -> Provenance | None:
        if self._recorder is None:
            return None
        return Together([self._recorder.provenance(), *self._repeat.provenances])
