"""Runs convolution blocks in their rewritten form, if a run has the kernels for that."""

from contextlib import (
    nullcontext,
)
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import (
    NoCode,
    Unsupported,
    is_out_of_memory,
    recovering_from_memory,
    summary,
)
from ..base.packages import package_of
from ..base.status import IN_BACKGROUND
from ..graphs.cache import Key, Work, form_of_tensor
from ..guards.provenance import Verdict
from ..guards.reach import Purpose
from ..guards.recorder import Recorder
from ..host import Host
from ..model import first_call
from ..model.classes import Classes
from ..model.families import Rewrite
from ..model.structure import Structure
from ..ops.channels_last import ChannelsLast
from ..regions.request import RunScope
from ..torchutil import compare
from ..torchutil.arguments import Arguments, Call
from .blocks import BlockCall, BoundWeights, Forward, Layer
from .engine import Engine
from .step import Mode, Step

_LARGEST_INPUT = (
    2**24
)  # elements; beyond it the GPU takes longer than Python, so no graph would pay


class Convolutions:
    """It decides once for each dtype, so that a picture's bits do not depend on a build's time."""

    def __init__(self, engine: Engine, model: nn.Module, host: Host, scope: RunScope) -> None:
        self._engine, self._model, self._host, self._scope = engine, model, host, scope
        self._ready: dict[torch.dtype | None, ChannelsLast] = {}
        self._missing: dict[torch.dtype | None, tuple[str, bool]] = {}

    def get(self) -> ChannelsLast:
        """Raises `NoCode` if the run goes without them."""
        dtype = self._host.compute_dtype
        if dtype not in self._ready and dtype not in self._missing:
            try:
                self._ready[dtype] = self._load(dtype or next(self._model.parameters()).dtype)
            except Unsupported as error:
                self._missing[dtype] = str(error), isinstance(error, NoCode) and error.for_now
        if dtype in self._missing:
            reason, for_now = self._missing[dtype]
            raise NoCode(reason, for_now=for_now)
        return self._ready[dtype]

    def _load(self, dtype: torch.dtype) -> ChannelsLast:
        options = self._scope.options
        if not options.uses("kernels"):
            raise Unsupported("WARMSTART_DISABLE turns kernels off")
        if job := self._engine.kernel_builds.pending(self._model, self._host, dtype, options):
            self._scope.progress.note_job(job)
            raise NoCode(IN_BACKGROUND, for_now=True)
        return ChannelsLast(self._engine.kernels.load(self._host.device))


class RewrittenBlock(Layer):
    """A convolution block that runs channels-last, on cuDNN and our own kernels.

    Compiling it with symbolic sizes would take minutes.
    """

    is_block = True

    def __init__(self, structure: Structure, classes: Classes, rewrite: Rewrite) -> None:
        super().__init__(structure, classes)
        self.rewrite = rewrite

    def _run(self, step: Step, call: BlockCall) -> Any:
        try:
            ops = step.run.convolutions()
        except NoCode as error:
            if self.held is None or error.for_now:
                raise
            self._note_slow(step, error)
        else:
            return self._rewritten(step, ops, call.eager, call.arguments)
        return super()._run(step, call)

    def _rewritten(
        self, step: Step, ops: ChannelsLast, eager: Forward, arguments: Arguments
    ) -> Any:
        nested = self.rewrite.inner_list is not None
        key = (
            self.structure.key,
            step.host.compute_dtype,
            step.host.device,
            _first_dtype(arguments),
        )
        verdict = step.run.verdicts.get(key)
        if verdict is not None and verdict.provenance.changed_state():
            verdict = None
        if verdict is not None and verdict.problem is not None:
            raise Unsupported(verdict.problem)
        with self._borrowed(step, private=nested or verdict is None) as bound:
            if verdict is None:
                verdict = step.run.verdicts[key] = self._judge(step, ops, bound, eager, arguments)
                if verdict.problem is not None:
                    raise Unsupported(verdict.problem)
            step.provenances.add(verdict.provenance)
            # Inner blocks may run patches, so they cannot be started again.
            with nullcontext() if nested else recovering_from_memory():
                return self._fast(step, ops, bound, arguments)

    def _fast(
        self, step: Step, ops: ChannelsLast, bound: BoundWeights, arguments: Arguments
    ) -> Tensor:
        step.counts["kernel_calls"] += 1
        step.outcomes.setdefault(id(self.module), None)
        extra = {} if bound.derived is None else {"derived": bound.derived}
        forward = partial(self.rewrite.forward, ops, bound.twin, **extra)
        args, kwargs = arguments
        result: Tensor
        replayable = step.graph_share and bound is self.held and self.rewrite.worth_a_graph
        if replayable and _suit_a_graph(arguments):
            kind = self.structure.key, step.settings, *map(form_of_tensor, args)
            key, work = Key(kind, bound.weights.addresses), Work(forward, step.graph_share)
            result = self._through_graphs(step, key, work, args).result
        else:
            result = forward(*args, **kwargs)
        return result.contiguous() if step.usual_layout else result

    def _judge(
        self,
        step: Step,
        ops: ChannelsLast,
        bound: BoundWeights,
        eager: Forward,
        arguments: Arguments,
    ) -> Verdict:
        if step.mode is Mode.CAPTURE:
            raise Unsupported("a function changed during the capture")
        inner = [getattr(self.module, name) for name in [self.rewrite.inner_list] if name]
        hollow = self.structure.twin(bound.given, hollow=True)
        packages = {package_of(type(layer).__module__) for layer in self.module.modules()}
        recorder, problem = Recorder(step.host, packages, Purpose.REWRITE), None

        def fast(call: Call) -> Any:
            args, kwargs = call.rebuild()
            return recorder.call(self.rewrite.forward, ops, hollow, *args, **kwargs)

        try:
            own = partial(recorder.call, self._own_block(step, bound, eager, inner))
            first_call.check(Call(arguments), fast, own, bound.given)
        except compare.Mismatch as error:
            problem = f"its kernels were dropped: {error}"
        except Exception as error:
            problem = f"the first call of its kernels failed ({summary(error)})"
            if recorder.refusals:
                problem = recorder.refusals[0]
            elif isinstance(error, Unsupported):
                raise
            elif is_out_of_memory(error):
                raise Unsupported(problem) from None
        return Verdict(recorder.provenance(), problem)


def _suit_a_graph(arguments: Arguments) -> bool:
    args, kwargs = arguments
    plain = bool(args) and not kwargs and all(type(arg) is Tensor for arg in args)
    return plain and args[0].numel() <= _LARGEST_INPUT


def _first_dtype(arguments: Arguments) -> object:
    return getattr(next(iter(arguments[0] or arguments[1].values()), None), "dtype", None)
