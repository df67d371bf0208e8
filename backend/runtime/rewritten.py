"""Runs convolution blocks in their rewritten form."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any

from torch import Tensor

from ..base.errors import (
    NoCode,
    Unsupported,
    is_out_of_memory,
    recovering_from_memory,
    summary,
)
from ..base.packages import package_of
from ..graphs.drafts import Launch
from ..guards.provenance import Verdict
from ..guards.reach import Purpose
from ..guards.recorder import Recorder
from ..model import first_call
from ..model.classes import Classes
from ..model.families import Rewrite
from ..model.structure import Structure
from ..ops.channels_last import ChannelsLast
from ..torchutil import compare
from ..torchutil.arguments import Arguments, Call, fill, form_of_tensor
from .blocks import BlockCall, BoundWeights, Forward, Layer
from .step import Mode, Step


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
        if verdict is not None and step.finds_changed(verdict.provenance):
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
                return self._fast(step, ops, bound, verdict, arguments)

    def _fast(
        self,
        step: Step,
        ops: ChannelsLast,
        bound: BoundWeights,
        verdict: Verdict,
        arguments: Arguments,
    ) -> Tensor:
        step.counts["kernel_calls"] += 1
        step.outcomes.setdefault(id(self.module), None)
        extra = {} if bound.derived is None else {"derived": bound.derived}
        part = partial(self._part, step, ops, bound, verdict)
        if self.rewrite.inner_list is None:
            return part(self.rewrite.forward, *arguments[0], constants=extra, **arguments[1])
        forward = partial(self.rewrite.forward, ops, bound.twin, part=part)
        result: Tensor = forward(*arguments[0], **arguments[1])
        return result

    def _part(
        self,
        step: Step,
        ops: ChannelsLast,
        bound: BoundWeights,
        verdict: Verdict,
        function: Callable[..., Tensor],
        *args: Any,
        constants: Mapping[str, Tensor] = MappingProxyType({}),
        **kwargs: Any,
    ) -> Tensor:
        """`function(ops, block, *args, **kwargs)`, which runs nobody else's code."""

        def run(args: Any, kwargs: Any) -> Tensor:
            result = function(ops, bound.twin, *args, **kwargs, **constants)
            return result.contiguous() if usual_layout else result

        usual_layout = step.usual_layout
        if step.ranges is None or bound is not self.held:
            with step.with_own_guards(not bound.packed):
                return run(args, kwargs)
        call = Call((args, kwargs))
        if call.hidden:
            return run(args, kwargs)
        template, forms = call.template, map(form_of_tensor, call.tensors)
        # A verdict stands for the structure, and for the functions that the rewrite calls.
        kind = (verdict, function), (bool(constants), usual_layout, template, *forms)
        site = step.numbers[self], function
        launch = Launch(site, kind, lambda *inputs: run(*fill(template, inputs)))
        result: Tensor = step.ranges.run(launch, call.tensors)
        return result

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
        packages |= self.structure.packages  # with that of a seamless padding
        recorder, problem = Recorder(step.host, packages, Purpose.REWRITE), None

        def fast(call: Call) -> Any:
            args, kwargs = call.rebuild()
            if inner:
                kwargs["part"] = lambda function, *given: function(ops, hollow, *given)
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


def _first_dtype(arguments: Arguments) -> object:
    return getattr(next(iter(arguments[0] or arguments[1].values()), None), "dtype", None)
