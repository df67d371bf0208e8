"""One call of one block, put in the terms that select and run compiled code."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from ..base.checksum import digest
from ..base.errors import Unsupported, recovering_from_memory
from ..base.options import Options
from ..compiler.queue import Job
from ..compiler.trace_input import TraceInput
from ..guards.provenance import Provenance
from ..host import Host
from ..model.classes import Classes
from ..model.structure import Structure
from ..torchutil import environment
from ..torchutil.arguments import (
    Arguments,
    Call,
    Layout,
    densify,
    form_of_tensor,
    in_words,
    require_plain,
)
from ..torchutil.precision import Flags
from ..torchutil.writes import address, storage_start
from ..weights.inputs import Weights, layout_text
from .variant import Variant

FIRST_USE = "first use"
_HISTORY = 100


class CompileProgress:
    """How far one model's compiles are, and where its code came from. Any thread may read it."""

    def __init__(self) -> None:
        self._jobs: tuple[Job, ...] = ()
        #: Each of those that succeeded, be it of kernels or ordered by another model.
        self._history: tuple[dict[str, Any], ...] = ()
        #: None until compiled code has run. False once any of it was compiled by this process.
        self.from_store: bool | None = None

    def note_job(self, job: Job, what: str = "Warmstart's kernels", cause: str = FIRST_USE) -> None:
        if job not in self._jobs:
            self._jobs = (*self._jobs, job)
            if not job.result.done():
                job.result.add_done_callback(partial(self._note_end, job, what, cause))

    def _note_end(self, job: Job, what: str, cause: str, _: object) -> None:
        if job.failure is None:
            seconds = round(time.monotonic() - job.started, 1)
            record = {"region": what, "cause": cause, "seconds": seconds}
            self._history = (*self._history[1 - _HISTORY :], record)

    def note_use(self, from_store: bool) -> None:
        self.from_store = from_store and self.from_store is not False

    @property
    def awaits_first_code(self) -> bool:
        return self.from_store is None and not all(job.result.done() for job in self._jobs)

    def begin_run(self) -> None:
        """The count starts again once all its compiles are over."""
        if all(job.result.done() for job in self._jobs):
            self._jobs = ()

    def snapshot(self) -> dict[str, Any]:
        jobs = self._jobs
        return {
            "compiles_finished": sum(job.result.done() for job in jobs),
            "compiles_failed": sum(job.failure is not None for job in jobs),
            "compiles_total": len(jobs),
            "compile_history": list(self._history),
            "from_store": self.from_store,
        }


class _Signature(NamedTuple):
    """All that selects a call's code. It is worked out once for each kind of block in a run."""

    kind: Hashable
    whole: Hashable
    sizes: tuple[int, ...]
    layouts: tuple[Layout, ...]
    is_dense: bool  # the code can take the inputs as they are


@dataclass(eq=False)
class RunScope:
    """Stands for one sampling run, without keeping its model alive."""

    options: Options
    fusions: tuple[str, ...]
    progress: CompileProgress
    cancels: int  # the queue's count when the run began
    model: int | None = None  # the id of its report
    #: It began without these, and goes on without them, so that its picture has one set of bits.
    skipped: set[Variant] = field(default_factory=set)
    misses: dict[Hashable, str] = field(default_factory=dict)  # by signature and sizes
    #: By block and arguments: why there is no code, and whether that is only for now.
    eager_calls: dict[Hashable, tuple[str, bool]] = field(default_factory=dict)
    traces: Counter[Hashable] = field(default_factory=Counter)
    diverged: dict[Hashable, str] = field(default_factory=dict)  # by signature
    signatures: dict[Hashable, _Signature] = field(default_factory=dict)  # by the call's form


#: Is given a variant, its sizes, a function of the inputs that launches it, and those inputs.
Replayer = Callable[[Variant, tuple[int, ...], Callable[..., Any], list[Tensor]], Any]


class Request:
    def __init__(
        self,
        structure: Structure,
        arguments: Arguments,
        weights: Weights,
        *,
        host: Host,
        classes: Classes,
        flags: Flags,
        run: RunScope,
        callouts: tuple[str, ...] = (),
        may_stop: bool = False,
        own_block: Callable[[Call], object] | None = None,
        unchanged: Container[Provenance] = (),
    ) -> None:
        """With `may_stop`, a call that ends halfway leaves its inputs as they were.

        The `unchanged` guards have held in this step, and no other code has run since.
        """
        self._may_stop, self.own_block, self.unchanged = may_stop, own_block, unchanged
        self.structure, self.host, self.run = structure, host, run
        self.classes, self.flags, self.fusions = classes, flags, run.fusions
        self.weights, self._arguments = weights, arguments
        self.cause = FIRST_USE  # of a compile, should one be needed

        quick = Call(arguments, quick=True)
        self.tensors = quick.tensors
        for tensor in self.tensors:
            require_plain(tensor)
        block = structure.key, weights.signature, callouts, flags
        form = block, quick.template, *map(form_of_tensor, self.tensors)
        if (known := run.signatures.get(form)) is None:
            known = run.signatures[form] = self._work_out(callouts)
        self.kind, self.signature, self.sizes, self._input_layouts, is_dense = known
        self._dense = self.tensors if is_dense else _densified(self.tensors)

    def _work_out(self, callouts: tuple[str, ...]) -> _Signature:
        call = Call(self._arguments, symbolic_ints=True)
        dense = [densify(tensor) for tensor in self.tensors]
        layouts = tuple(layout for _, layout in dense)
        kind = self.structure.key, self.weights.signature, layouts, callouts, self.fusions
        is_dense = all(made is given for (made, _), given in zip(dense, self.tensors, strict=True))
        return _Signature(kind, (kind, call.template, self.flags), call.sizes(), layouts, is_dense)

    @cached_property
    def call(self) -> Call:
        """With dense tensors. Only a first call needs it."""
        return Call(self._arguments, symbolic_ints=True).with_tensors(self._dense)

    def with_call(self, call: Call) -> "Request":
        """The same request on copies of its tensors."""
        other = copy.copy(self)
        other.tensors, other._dense = call.tensors, _densified(call.tensors)
        other.call = call.with_tensors(other._dense)
        return other

    def execute(self, variant: Variant, replay: Replayer | None = None) -> Any:
        given, dense, mutated = self.tensors, self._dense, variant.mutated
        for index in mutated:
            if sum(_share_memory(given[index], other) for other in given) > 1:
                raise Unsupported("it writes to an input that shares memory with another")
        launch = partial(_launch, variant, self.sizes, self.weights)
        run = partial(replay, variant, self.sizes, launch) if replay else lambda x: launch(*x)
        result = self._run_or_undo(run, [dense[index] for index in mutated])
        for index in mutated:
            if dense[index] is not given[index] and address(dense[index]) != address(given[index]):
                # The code wrote to our dense copy, and may have returned it.
                given[index].copy_(dense[index])
                returned = Call(result)
                tensors = [
                    given[index] if t.is_set_to(dense[index]) else t for t in returned.tensors
                ]
                result = returned.with_tensors(tensors).rebuild()
        return result

    def _run_or_undo(self, run: Callable[[list[Tensor]], Any], written: list[Tensor]) -> Any:
        if written and not self._may_stop:
            return run(self._dense)
        with recovering_from_memory():
            saved = [tensor.clone() for tensor in written]
            try:
                return run(self._dense)
            except Exception:
                for tensor, before in zip(written, saved, strict=True):
                    tensor.copy_(before)
                raise

    def trace_input(self) -> TraceInput:
        layouts = [*self._input_layouts, *self.weights.layouts]
        return TraceInput(self.structure, self.call, self.weights, layouts, self.host, self.fusions)

    @property
    def label(self) -> str:
        name = type(self.structure.root).__name__
        tensors = self.call.tensors
        return f"{name} (width {tensors[0].shape[-1]})" if tensors and tensors[0].ndim else name

    def description(self) -> dict[str, Any]:
        """The key in readable form: structure and signature, never weights or file names.

        Nor does it say which card the host has, so that equal cards share their code.
        """
        home = self.host.device
        inputs = [f"{layout_text(x)} {list(x.small_sizes)}" for x in self._input_layouts]
        weights, inputs = (
            [line.replace(f" {home} ", f" {home.type} ") for line in lines]
            for lines in (self.weights.lines, inputs)
        )
        return {
            "block": type(self.structure.root).__name__,
            "structure": self.structure.lines,
            "weights": weights,
            "arguments": in_words(self.call.template),
            "inputs": inputs,
            "fusions": " ".join(self.fusions),
        }

    def key(self) -> str:
        return digest(repr(self.description()))

    def environment(self) -> dict[str, str]:
        return environment.of(self.host.device, self.host.code.version)


def form_of(arguments: Arguments) -> Hashable:
    """Equal for two calls that differ only in the values of their tensors."""
    call = Call(arguments, quick=True)
    return call.template, tuple((tensor.shape, tensor.dtype) for tensor in call.tensors)


def _launch(variant: Variant, sizes: tuple[int, ...], weights: Weights, *inputs: Tensor) -> Any:
    with weights.active():
        return variant.execute(sizes, [*inputs, *weights.tensors])


def _densified(tensors: list[Tensor]) -> list[Tensor]:
    return [densify(tensor)[0] for tensor in tensors]


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return bool(storage_start(first) == storage_start(second))
