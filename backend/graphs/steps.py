"""Captures a whole step as a CUDA graph where launches dominate, and replays it."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ..base.errors import ThreadBusy, Unsupported, is_out_of_memory, summary
from ..base.status import Status
from ..guards.provenance import CombinedProvenance, Provenance
from ..guards.recorder import Recorder
from ..host import Host
from ..regions.request import RunScope
from ..runtime.step import Step
from ..threads.hold import other_threads_held
from ..torchutil import compare, devices
from ..torchutil.arguments import Call
from . import capture

#: Runs the model on a step and its arguments, launching every kernel from Python.
Launch = Callable[[Step, Any], Any]

MAX_GRAPHS = 6  # CFG, PAG and areas can need several in one run
_LONGEST_STEP = 0.5  # seconds; a replay cannot be cancelled
# A capture costs about three steps. It is made at once if steps are short or Python takes nearly
# all of their time. Otherwise a graph only closes the gaps between kernels and between steps, a
# few percent, so it waits for a shape that stays in use.
_SHORT_STEP = 0.05  # seconds
_LAUNCH_BOUND, _GPU_BOUND = 0.9, 0.1  # Python's share of the step's time
_STEPS_TO_WAIT = 32
_SHORT_RUN = 4  # steps; too few to pay for a capture, unless the shape comes back


def calls_to_wait(host: Host) -> int:
    """In a shape's first call the libraries make their plans, which no capture allows."""
    return _SHORT_RUN if host.jobs.planned_steps and host.jobs.planned_steps <= _SHORT_RUN else 1


class Payoff(Enum):
    NOW = "it pays at once"
    LATER = "it pays once this shape has been in use for a while"
    NEVER = "the GPU is kept busy without it"
    UNKNOWN = "Python paused during the step"  # for a collection, most often


def judge(launching: float, total: float) -> Payoff:
    """From the seconds that Python spent on a step's launches, and those until it was ready."""
    launch_bound = launching >= _LAUNCH_BOUND * total
    if total > _LONGEST_STEP:
        return Payoff.UNKNOWN if launch_bound else Payoff.NEVER
    if launching < _GPU_BOUND * total:
        return Payoff.NEVER
    return Payoff.NOW if launch_bound or total <= _SHORT_STEP else Payoff.LATER


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Call
    provenance: Provenance
    outcomes: dict[int, str | None]
    bytes: int = 0

    def replay(self, tensors: list[Tensor]) -> Any:
        for static, tensor in zip(self.inputs, tensors, strict=True):
            static.copy_(tensor)
        self.graph.replay()
        # The next replay overwrites the graph's own output.
        return self.output.with_tensors([t.clone() for t in self.output.tensors]).rebuild()


@dataclass
class _Refusal:
    reason: str
    scope: RunScope | None = None  # it holds for this run only
    provenance: Provenance | None = None  # it holds until one of these globals changes

    def holds(self, step: Step) -> bool:
        if self.provenance is not None and self.provenance.changed_state():
            return False
        return self.scope in (None, step.scope)


@dataclass
class _Waiting:
    steps: int = 0
    until: int = 1


class Capturer:
    """Makes all captures on one device, on one stream, while all other threads stand still."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._thread = threading.local()
        self._spoilt = False

    def capture(
        self, work: Callable[[], None], sibling: torch.cuda.CUDAGraph | None
    ) -> torch.cuda.CUDAGraph:
        devices.synchronize(self._device)  # blocks that are still in use cannot be returned
        devices.empty_cache(self._device)  # a step's memory is about to be taken a second time
        return self.capture_pieces(lambda _: work(), sibling)[0]

    def capture_pieces(
        self, work: Callable[[Callable[[], None]], None], sibling: torch.cuda.CUDAGraph | None
    ) -> list[torch.cuda.CUDAGraph]:
        if self._spoilt:
            raise Unsupported("the driver discarded an earlier one. Restart to try again")
        devices.synchronize(self._device)  # so that no other thread is waiting for our kernels
        try:
            with other_threads_held():
                if self._stream is None or not hasattr(self._thread, "has_workspaces"):
                    self._stream = capture.capture_stream(self._device, self._stream)
                    self._thread.has_workspaces = True
                return capture.capture(work, self._stream, sibling)
        except capture.VoidCapture:
            self._spoilt = True
            raise

    @contextmanager
    def dropping_graphs(self, any_exist: bool) -> Iterator[None]:
        """No replay is under way inside it, and afterwards the driver has their memory back."""
        if any_exist:
            devices.synchronize(self._device)
        yield
        if any_exist:
            capture.return_graph_memory(self._device)


class StepGraphs:
    """One model's graphs, by the shapes and options of the step."""

    def __init__(self, status: Status, capturer: Capturer) -> None:
        self._status, self._capturer = status, capturer
        self._entries: OrderedDict[Hashable, _Graph | _Refusal | _Waiting] = OrderedDict()
        self._identity: Hashable = None

    @property
    def graphs(self) -> list[_Graph]:
        return [entry for entry in self._entries.values() if isinstance(entry, _Graph)]

    def keep_only(self, identity: Hashable) -> bool:
        """Graphs hold addresses and a structure. When either changes they go, and this is False."""
        same, self._identity = identity == self._identity, identity
        if not same:
            self.release()
        return same

    def release(self) -> None:
        with self._capturer.dropping_graphs(bool(self.graphs)):
            self._entries = OrderedDict()

    def replay(self, step: Step, call: Call) -> Any:
        """The step's result from its graph, or None if it has none. The weights must be held."""
        key = _key(step, call)
        graph = self._entries.get(key)
        if not isinstance(graph, _Graph) or graph.provenance.changed_state():
            return None
        self._entries.move_to_end(key)
        step.host.jobs.check_cancelled()
        step.counts.update(compiled_calls=1, replays=1)
        step.outcomes = graph.outcomes
        with step.pacer.paced():
            return graph.replay(call.tensors)

    def run(
        self, step: Step, call: Call, launch: Callable[[], Any], again: Launch
    ) -> tuple[Any, str]:
        """For a step that `replay` has no graph for: its result, and how that came about.

        `launch` is the step; `again` repeats it.
        """
        if any(tensor.device != step.host.device for tensor in call.tensors):
            return launch(), "off: an input is not on the GPU"
        key = _key(step, call)
        if isinstance(self._entries.get(key), _Graph):  # a global changed
            self.release()
        entry = self._entries.get(key)
        if isinstance(entry, _Refusal) and entry.holds(step):
            return launch(), f"off: {entry.reason}"
        if not isinstance(entry, _Waiting):
            entry = self._entries[key] = _Waiting()
        self._entries.move_to_end(key)
        if len(self._entries) > MAX_GRAPHS:
            devices.synchronize(step.host.device)
            self._entries.popitem(last=False)
        entry.steps += 1
        if entry.steps <= (until := max(entry.until, calls_to_wait(step.host))):
            return launch(), f"waiting: this shape has had {entry.steps} of {until + 1} steps"
        return self._rehearse(key, entry, step, call, launch, again)

    def _rehearse(
        self,
        key: Hashable,
        waiting: _Waiting,
        step: Step,
        call: Call,
        launch: Callable[[], Any],
        again: Launch,
    ) -> tuple[Any, str]:
        """Time the real step, and capture it if that pays. The real result is returned."""
        result, launching, total = _timed(step, launch)
        payoff = judge(launching, total)
        if reason := step.capture_blocker or (payoff is Payoff.NEVER and payoff.value):
            self._entries[key] = _Refusal(reason, step.scope)
            return result, f"off: {reason}"
        if payoff is Payoff.UNKNOWN:
            return result, f"waiting: {payoff.value}"
        if payoff is Payoff.LATER and waiting.until == 1:
            waiting.until = _STEPS_TO_WAIT
            return result, f"waiting: {payoff.value}"
        if not step.host.memory.find_room(step.host.memory.step_bytes):
            self._entries[key] = _Refusal("VRAM is short", step.scope)
            return result, "off: VRAM is short"
        recorder = Recorder(step.host)
        try:
            self._entries[key] = self._capture(step, call, result, again, recorder)
        except Exception as error:
            reason = summary(error)
            self._status.say_once(f"steps run without a CUDA graph: the capture failed ({reason}).")
            passing = is_out_of_memory(error) or isinstance(error, ThreadBusy)
            scope = step.scope if passing else None
            self._entries[key] = _Refusal(reason, scope, recorder.provenance())
            return result, f"off: {reason}"
        step.counts["captures"] += 1
        return result, "on"

    def _capture(
        self, step: Step, call: Call, expected: Any, again: Launch, recorder: Recorder
    ) -> _Graph:
        inputs = [tensor.clone() for tensor in call.tensors]
        output = Call(expected)
        output = output.with_tensors([torch.empty_like(tensor) for tensor in output.tensors])
        silent = replace(step, capturing=True, counts=step.counts.copy(), outcomes={})

        def work() -> None:
            arguments = call.rebuild_sealed(inputs, (), recorder.refusals)
            result = Call(recorder.call(again, silent, arguments))
            for static, tensor in zip(output.tensors, result.tensors, strict=True):
                static.copy_(tensor)

        sibling = next((graph.graph for graph in self.graphs), None)
        with step.regions.exclusively():  # the blocks need it, and a held thread would keep it
            captured = self._capturer.capture(work, sibling)
        provenance = CombinedProvenance([recorder.provenance(), *silent.provenances])
        graph = _Graph(captured, inputs, output, provenance, silent.outcomes)
        free = step.host.memory.free()
        compare.compare(graph.replay(call.tensors), expected)
        graph.bytes = int(max(free - step.host.memory.free(), 0))
        return graph


def _key(step: Step, call: Call) -> Hashable:
    tensors = tuple((t.shape, t.stride(), t.dtype, t.device) for t in call.tensors)
    return call.template, tensors, step.flags, step.options, torch.is_inference_mode_enabled()


def _timed(step: Step, launch: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds that Python spent on launches, and the seconds until it was ready."""
    stream = torch.cuda.current_stream(step.host.device)
    stream.synchronize()
    waited, started = step.pacer.waited, time.perf_counter()
    result = launch()
    launching = time.perf_counter() - started - (step.pacer.waited - waited)
    stream.synchronize()
    return result, launching, time.perf_counter() - started
