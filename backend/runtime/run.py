"""Runs the denoising steps of one model for one sampling run.

A step is replayed from a CUDA graph if it has one. Otherwise the model's own forward runs, with a
unit of `blocks` standing in for each block, and ranges of those may have graphs.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import NoCode, Unsupported, is_out_of_memory, summary
from ..base.options import Options
from ..base.override import Override, together
from ..base.status import Replay
from ..compiler.passes import patterns
from ..graphs import capture
from ..graphs import step as whole_steps
from ..graphs.cache import Outcome, Size
from ..graphs.pacing import Pacer
from ..graphs.payoff import Payoff, timed
from ..graphs.ranges import Ranges
from ..graphs.step import Repeat, StepCapture
from ..host import Host
from ..model.families import Family
from ..ops.attention import with_chosen
from ..ops.context import OperatorContext
from ..regions.request import RunScope, form_of
from ..threads.turn import BUSY
from ..torchutil.arguments import Arguments, Call, form_of_tensor
from .bindings import WeightBindings
from .blocks import Forward, Unit
from .convolutions import Convolutions
from .engine import Engine
from .fallback import or_eager, rules_everything_out
from .held import HeldWeights
from .plan import Plan
from .step import Mode, RunContext, Step


class Run:
    """Borrows the model until `close`. It differs only inside `step`, for the calling thread."""

    def __init__(
        self,
        engine: Engine,
        model: nn.Module,
        family: Family,
        host: Host,
        options: Options,
        name: str,
    ) -> None:
        self._engine, self._model, self._family = engine, model, family
        self._host, self._options = host, options
        state = self._state = engine.state_of(model, name, family.name, host.device)
        self.report = state.report
        state.begin_run()
        self._plan: Plan | None = None
        self._held: HeldWeights | None = None
        self._weights = WeightBindings(engine, state, host, options)
        fusions = patterns.chosen(options, host.device)
        scope = RunScope(options, fusions, state.progress, engine.queue.cancels, self.report.id)
        operators = OperatorContext(
            engine.kernels, engine.tuner, options, host.weights.int8_linear(),
            engine.kernel_builds.for_run(host, options, state.progress.note_job),
        )  # fmt: skip
        self._context = RunContext(
            host, scope, engine.regions, operators, state.graphs, Pacer(host.device),
            Convolutions(engine, model, host, scope).get, engine.verdicts,
            partial(_release_optional_memory, host, self._weights),
            partial(_borrow, host, self._weights),
        )  # fmt: skip
        #: By the form of the steps for which no region had its code: why, for each block.
        self._waiting_steps: dict[Hashable, list[str]] = {}
        self._last_was_waiting = True
        self._is_steady = False  # the latest step was replayed by ranges, and no unit fell back

    def step(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`forward(*args, **kwargs)`, by the fastest way that gives its result."""
        return or_eager(
            partial(self._step_in_turn, forward, (args, kwargs)),
            lambda error: self.skip(str(error)),
            partial(with_chosen(forward), *args, **kwargs),
        )

    def skip(self, reason: str) -> None:
        """Record that a whole step runs as it would without us."""
        self._engine.status.note_skipped(self.report, reason)

    def resume(self, plan: Plan | None) -> None:
        """Start from the plan of an earlier run. It is checked like any other."""
        self._plan = plan

    def close(self) -> Plan | None:
        """Gives the weights back. The plan that it returns still refers to the model."""
        plan, self._plan, self._held = self._plan, None, None
        turn = self._engine.turn(self._host.device)
        turn.soon(self._state.graphs.end_run)
        turn.soon(partial(self._weights.end, plan))
        self._engine.background.after_run(self._host)
        return plan

    def _step_in_turn(self, forward: Forward, arguments: Arguments) -> Any:
        host, state, background = self._host, self._state, self._engine.background
        if reason := rules_everything_out(host.device):
            raise Unsupported(reason)
        with self._engine.turn(host.device).taken(host.code.packages) as is_ours:
            if not is_ours:
                raise Unsupported(BUSY)
            state.depth += 1
            try:
                if state.depth > 1:  # the weights and the graphs are in use by the outer call
                    return forward(*arguments[0], **arguments[1])
                background.before_step(host)
                with host.allocations.model_call():
                    result = self._step_unless_waiting(forward, arguments)
            finally:
                state.depth -= 1
            background.after_step(host, low_memory=self._weights.low_memory)
            return result

    def _step_unless_waiting(self, forward: Forward, arguments: Arguments) -> Any:
        """Where no region has its code, the units note what is needed. Then they only cost time."""
        form = None
        may_be_waiting = self._waiting_steps or self._last_was_waiting
        if self._options.background and may_be_waiting:
            with suppress(RecursionError):  # other nodes can put anything among the arguments
                form = form_of(arguments)
        if form in self._waiting_steps:
            self._engine.status.count({"eager_calls": len(self._waiting_steps[form])})
            self._engine.status.note_blocks(self.report, self._waiting_steps[form], {})
            return with_chosen(forward)(*arguments[0], **arguments[1])
        step, result = self._planned_step(forward, arguments)
        self._last_was_waiting = step.is_waiting
        if form is not None and step.is_waiting:
            self._waiting_steps[form] = [why or min(step.awaited) for why in step.outcomes.values()]
        return result

    def _planned_step(self, forward: Forward, arguments: Arguments) -> tuple[Step, Any]:
        plan, step, call = self._plan_and_step(arguments)
        inputs, steps = (*arguments[0], *arguments[1].values()), self._host.jobs.planned_steps
        self._context.operators.begin_step(self.report.name, inputs, steps)
        was_low = self._weights.low_memory
        try:
            return step, self._with_weights(plan, step, forward, arguments, call)
        except Exception as error:
            # Only a step that runs nobody else's code can be run a second time unnoticed.
            if call is None or was_low or not is_out_of_memory(error):
                raise
        self._context.release_optional_memory()
        step = Step(self._context, step.mode, step.usual_layout)
        return step, self._with_weights(plan, step, forward, call.rebuild(), call)

    def _plan_and_step(self, arguments: Arguments) -> tuple[Plan, Step, Call | None]:
        """In an open step each unit checks itself, so a steady run need not check them here too."""
        was_steady, self._is_steady = self._is_steady, False
        if was_steady and self._plan is not None and not self._plan.outline_changed():
            step, call = self._new_step(self._plan, arguments)
            if step.mode is Mode.OPEN:
                return self._plan, step, call
        plan = self._current_plan()
        return plan, *self._new_step(plan, arguments)

    def _current_plan(self) -> Plan:
        if self._plan is None or self._plan.changed():
            self._plan = None
            try:
                self._plan = Plan(self._model, self._family, self._host)
            except Exception as error:  # a model can be any Python at all
                raise Unsupported(f"its structure could not be read ({summary(error)})") from None
        return self._plan

    def _new_step(self, plan: Plan, arguments: Arguments) -> tuple[Step, Call | None]:
        """With its arguments, if it is a function of them alone."""
        code = self._host.code
        usual_layout = plan.patched is not None or code.shows_activations(arguments)
        step = Step(self._context, Mode.OPEN, usual_layout)
        if not self._family.replayable:
            step.capture_blocker = "the model's own loop runs between them"
        else:
            step.capture_blocker = plan.patched
        if step.capture_blocker is None:
            try:
                call, step.mode = Call(code.step_arguments(arguments)), Mode.PURE
                return step, call
            except Unsupported as error:
                step.capture_blocker = str(error)
        return step, None

    def _with_weights(
        self, plan: Plan, step: Step, forward: Forward, arguments: Arguments, call: Call | None
    ) -> Any:
        weights, graphs, operators = self._weights, self._state.graphs, self._context.operators
        no_graphs, impure = self._why_no_graphs(), step.capture_blocker
        self._context.pacer.begin_step()
        with ExitStack() as stack:
            stack.callback(self._finish, plan, step)
            with self._host.allocations.aside():
                weights.hold(plan, stack)
                repack = self._options.uses("copies") and self._has_convolutions()
                is_current = weights.refresh(plan, repack=repack, whole=call is not None)
            if not is_current:
                self._held = None

            # The usual step of a repeated job is a replay, which needs no unit to have its weights.
            key = None if call is None or no_graphs else _key(step, call)
            if is_current and call and key and (graph := whole_steps.find(graphs, key)):
                self._host.jobs.check_cancelled()
                result = graph.replay(call.tensors)
                self._context.pacer.keep_close()
                step.counts.update(compiled_calls=1, replays=1)
                step.outcomes = graph.notes
                self.report.note_replay(Replay.ON)
                return result

            with self._host.allocations.aside():
                weights.hand_out(plan, repack=repack)
            operators.uncapturable = None
            stack.enter_context(operators.active())
            renew = partial(self._renew, plan, repack)
            launch = partial(self._launch, plan, forward, renew if call is None else None)
            if call and key and weights.resident:
                result, outcome = self._whole(step, launch, arguments, call, key)
            elif is_current and not no_graphs:
                if self._held is None or self._held.plan is not plan:
                    self._held = HeldWeights(plan, self._host, renew)
                result, outcome = self._by_ranges(step, launch, arguments, self._held)
                if outcome.replay is Replay.BY_BLOCK:
                    outcome = Outcome(Replay.BY_BLOCK, impure or plan.why_not_resident())
            else:
                result = launch(step, arguments)
                outcome = Outcome(Replay.OFF, no_graphs or plan.why_not_resident())
            self.report.note_replay(*outcome)
            return result

    def _whole(
        self,
        step: Step,
        launch: Callable[..., Any],
        arguments: Arguments,
        call: Call,
        key: Hashable,
    ) -> tuple[Any, Outcome]:
        run, size = self._context, Size(True, sum(map(Tensor.numel, call.tensors)))
        shape = run.graphs.count_step(key, size)
        if any(tensor.device != run.graphs.device for tensor in call.tensors):
            return launch(step, arguments), Outcome(Replay.OFF, "an input is not on the GPU")
        if outcome := run.graphs.hindrance(shape, self._host):
            return launch(step, arguments), outcome
        real = partial(launch, step, arguments)
        result, payoff = (real(), None) if shape.pays else timed(real, run.pacer)
        blocker = step.capture_blocker or run.operators.uncapturable
        if outcome := run.graphs.weigh(shape, payoff, blocker):
            return result, outcome
        again = Step(run, Mode.CAPTURE, step.usual_layout)
        lock = run.regions.exclusively()
        repeat = Repeat(partial(launch, again), again.provenances, again.outcomes, lock)
        outcome = StepCapture(run.graphs, shape, repeat, self._host).after(call, result)
        step.counts["captures"] += outcome.replay is Replay.ON
        return result, outcome

    def _by_ranges(
        self, step: Step, launch: Callable[..., Any], arguments: Arguments, held: HeldWeights
    ) -> tuple[Any, Outcome]:
        run, given = self._context, (*arguments[0], *arguments[1].values())
        sizes = [value.shape for value in given if isinstance(value, Tensor)]
        size = Size(False, sum(map(torch.Size.numel, sizes)))
        shape = run.graphs.count_step((step.settings, *sizes), size)
        ranges = Ranges(run.graphs, shape, held, self._host, run.pacer)
        step.ranges = ranges if shape.graphs or not ranges.hindrance else None
        step.numbers, real = held.plan.numbers, partial(launch, step, arguments)
        is_timed = not (ranges.hindrance or shape.pays)
        result, payoff = timed(real, run.pacer) if is_timed else (real(), None)
        ranges.close()
        self._is_steady = bool(ranges.replayed) and not step.fell_back
        # Blocks that wait for their code would leave short ranges behind for good.
        blocker, outcome = run.operators.uncapturable or next(iter(step.awaited), None), None
        if blocker or is_timed:
            # Ranges close no gap between steps, which is all that would pay later.
            payoff = Payoff.NEVER if payoff is Payoff.LATER else payoff
            outcome = run.graphs.weigh(shape, payoff, blocker)
        return result, ranges.outcome(outcome)

    def _launch(
        self,
        plan: Plan,
        forward: Forward,
        renew: Callable[[Unit], None] | None,
        step: Step,
        arguments: Arguments,
    ) -> Any:
        """The model's own forward, which launches every kernel from Python."""

        def call(unit: Unit, eager: Forward, args: Any, kwargs: Any) -> Any:
            if self._state.depth > 1:
                return eager(*args, **kwargs)
            self._host.allocations.after_block()
            if renew is not None:
                renew(unit)
            return unit.call(step, with_chosen(eager), args, kwargs)

        with together(Override(*u.structure.entrance(), partial(call, u)) for u in plan.units):
            result = forward(*arguments[0], **arguments[1])
        self._host.allocations.after_block()
        if not self._family.rewrites:
            return result
        results = Call(result)
        return results.with_tensors([tensor.contiguous() for tensor in results.tensors]).rebuild()

    def _renew(self, plan: Plan, repack: bool, unit: Unit) -> None:
        with self._host.allocations.aside():
            self._weights.renew(plan, unit, repack=repack)

    def _why_no_graphs(self) -> str | None:
        if not self._options.uses("graphs"):
            return "WARMSTART_DISABLE turns graphs off"
        return capture.missing(self._host.device)

    def _has_convolutions(self) -> bool:
        with suppress(NoCode):
            return bool(self._family.rewrites and self._context.convolutions())
        return False

    def _finish(self, plan: Plan, step: Step) -> None:
        step.ranges = None  # a patch's error can keep the step alive
        self._engine.queue.rest()
        self._engine.status.count(step.counts)
        self._state.update_report()
        if not plan.units:
            self.skip("it has no repeated blocks")
        if step.outcomes:
            ran = (unit for unit in plan.units if step.outcomes.get(id(unit.module), "") is None)
            picks = (unit.narrow_picks(self._host) for unit in ran if self._options.narrows)
            narrowed = {self._options.precision: sum(map(len, picks))}
            outcomes, callouts = step.outcomes.values(), step.callouts.values()
            self._engine.status.note_blocks(self.report, outcomes, narrowed, callouts)


def _borrow(
    host: Host, weights: WeightBindings, unit: Unit, private: bool
) -> AbstractContextManager[Any]:
    return host.allocations.set_up_aside(weights.borrow(unit, private))


def _release_optional_memory(host: Host, weights: WeightBindings) -> None:
    host.allocations.end()  # a recording does not survive a failed allocation
    weights.release_optional_memory()


def _key(step: Step, call: Call) -> Hashable:
    return call.template, tuple(map(form_of_tensor, call.tensors)), step.settings
