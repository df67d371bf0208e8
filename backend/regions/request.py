"""One call of one block, put in the terms that select and run compiled code."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..base.checksum import digest
from ..base.errors import Unsupported, recovering_from_memory
from ..base.options import Options
from ..compiler.queue import Job
from ..compiler.trace_input import TraceInput
from ..host import Host
from ..model.classes import Classes
from ..model.structure import Structure
from ..torchutil import environment
from ..torchutil.arguments import Arguments, Call, densify, in_words
from ..torchutil.precision import Flags
from ..weights.inputs import Weights, layout_text
from .variant import Variant

FIRST_USE = "first use"


class CompileProgress:
    """How far one model's compiles are, and where its code came from. Any thread may read it."""

    def __init__(self) -> None:
        self._jobs: tuple[Job, ...] = ()
        #: None until compiled code has run. False once any of it was compiled by this process.
        self.from_store: bool | None = None

    def note_job(self, job: Job) -> None:
        if job not in self._jobs:
            self._jobs = (*self._jobs, job)

    def note_use(self, from_store: bool) -> None:
        self.from_store = from_store and self.from_store is not False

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
            "from_store": self.from_store,
        }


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
    eager_calls: dict[Hashable, str] = field(default_factory=dict)  # by block and arguments
    traces: Counter[Hashable] = field(default_factory=Counter)
    diverged: dict[Hashable, str] = field(default_factory=dict)  # by signature


#: Takes the place of `Variant.execute`, and is given the inputs and the weights apart.
Replayer = Callable[[Variant, tuple[int, ...], list[Tensor], Weights], Any]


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
    ) -> None:
        """With `may_stop`, a call that ends halfway leaves its inputs as they were."""
        self._may_stop, self.own_block = may_stop, own_block
        self.structure, self.host, self.run = structure, host, run
        self.classes, self.flags, self.fusions = classes, flags, run.fusions
        self.weights = weights
        self.cause = FIRST_USE  # of a compile, should one be needed
        self._take(Call(arguments, symbolic_ints=True))
        self.sizes = self.call.sizes()
        self.kind = (structure.key, weights.signature, self._input_layouts, callouts, run.fusions)
        self.signature = (self.kind, self.call.template, flags)

    def _take(self, call: Call) -> None:
        dense = [densify(tensor) for tensor in call.tensors]
        self.original = call
        self.call = call.with_tensors([tensor for tensor, _ in dense])
        self._input_layouts = tuple(layout for _, layout in dense)

    def with_call(self, call: Call) -> "Request":
        """The same request on copies of its tensors."""
        other = copy.copy(self)
        other._take(call)
        return other

    def execute(self, variant: Variant, replay: Replayer | None = None) -> Any:
        with self.weights.active():
            return self._execute(variant, replay)

    def _execute(self, variant: Variant, replay: Replayer | None) -> Any:
        given, dense = self.original.tensors, self.call.tensors
        mutated = variant.mutated
        if replay is not None and not mutated:
            with recovering_from_memory():
                return replay(variant, self.sizes, dense, self.weights)
        for index in mutated:
            if sum(_share_memory(given[index], other) for other in given) > 1:
                raise Unsupported("it writes to an input that shares memory with another")
        result = self._execute_or_undo(variant, [dense[index] for index in mutated])
        for index in mutated:
            if dense[index].data_ptr() != given[index].data_ptr():
                # The code wrote to our dense copy, and may have returned it.
                given[index].copy_(dense[index])
                returned = Call(result)
                tensors = [
                    given[index] if t.is_set_to(dense[index]) else t for t in returned.tensors
                ]
                result = returned.with_tensors(tensors).rebuild()
        return result

    def _execute_or_undo(self, variant: Variant, written: list[Tensor]) -> Any:
        tensors = [*self.call.tensors, *self.weights.tensors]
        if written and not self._may_stop:
            return variant.execute(self.sizes, tensors)
        with recovering_from_memory():
            saved = [tensor.clone() for tensor in written]
            try:
                return variant.execute(self.sizes, tensors)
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
        """The key in readable form: structure and signature, never weights or file names."""
        return {
            "block": type(self.structure.root).__name__,
            "structure": self.structure.lines,
            "weights": self.weights.lines,
            "arguments": in_words(self.call.template),
            "inputs": [f"{layout_text(x)} {list(x.small_sizes)}" for x in self._input_layouts],
            "fusions": " ".join(self.fusions),
        }

    def key(self) -> str:
        return digest(repr(self.description()))

    def environment(self) -> dict[str, str]:
        return environment.of(self.host.device, self.host.code.version)


def form_of(arguments: Arguments) -> Hashable:
    """Equal for two calls that differ only in the values of their tensors."""
    call = Call(arguments)
    return call.template, tuple((tensor.shape, tensor.dtype) for tensor in call.tensors)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
