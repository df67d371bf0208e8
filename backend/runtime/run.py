"""Runs the denoising steps of one model for one sampling run."""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from ..base.errors import Unsupported, is_out_of_memory, summary
from ..base.options import Options
from ..base.override import Override, together
from ..compiler.kernel_builds import norms_of
from ..compiler.passes import patterns
from ..host import Host
from ..model.families import Family
from ..ops.int8 import Int8Step
from ..regions.request import RunScope, form_of
from ..threads.turn import BUSY
from ..torchutil import modules, precision, toolchain
from ..torchutil.arguments import Arguments, Call
from . import outcomes
from .bindings import WeightBindings
from .blocks import Unit
from .engine import Engine
from .pacing import Pacer
from .plan import Plan
from .step import Step

_LONG_RUN = 40.0  # seconds; by then a few more for tracing are not noticed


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
        self._kept = engine.state_of(model, name, family.name, host.device)
        self.report, self.progress = self._kept.report, self._kept.progress
        self.progress.begin_run()
        self._scope = RunScope(
            options.background, self.progress, engine.queue.cancels, options.on_miss, self.report.id
        )
        self._started = time.monotonic()
        self._no_kernels: dict[torch.dtype, str | None] = {}  # decided once, for the whole run
        #: The counts of steps for which nothing was ready, by the form of their arguments.
        self._all_eager: dict[Hashable, Counter[str]] = {}
        self._last_counts: Counter[str] | None = Counter()  # None if something was
        self._pacer, self._fusions = Pacer(host.device), patterns.chosen(options, host.device)
        self._plan: Plan | None = None
        self._loan = WeightBindings(engine, self._kept, host, options)

    def step(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """`forward(*args, **kwargs)`, by the fastest way that gives its result."""
        if reason := rules_everything_out(self._host.device):
            self.skip(reason)
            return forward(*args, **kwargs)
        kept = self._kept
        with self._engine.turn(self._host.device).taken(self._host.code.packages) as is_ours:
            if not is_ours:
                self.skip(BUSY)
                return forward(*args, **kwargs)
            kept.depth += 1
            try:
                if kept.depth > 1:  # the weights and the graphs are in use by the outer call
                    return forward(*args, **kwargs)
                return self._step_and_catch_up(forward, args, kwargs)
            finally:
                kept.depth -= 1

    def skip(self, reason: str) -> None:
        """Record that a whole step runs as it would without us."""
        outcomes.note_skipped(self.report, self._engine.status, reason)

    def resume(self, plan: Plan | None) -> None:
        """Start from the plan of an earlier run. It is checked like any other."""
        self._plan = plan

    def close(self) -> Plan | None:
        """Gives the weights back. The plan that it returns still refers to the model."""
        plan, self._plan = self._plan, None
        self._engine.queue.rest()
        self._engine.turn(self._host.device).soon(partial(self._loan.end, plan))
        if (background := self._engine.background).pending and not self._host.jobs.run_when_idle(
            background
        ):
            background.catch_up(idle=True)
        return plan

    def _step_and_catch_up(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        background, host, loan = self._engine.background, self._host, self._loan
        if background.needs_vram and not loan.low_memory:
            background.share_vram(host)
        if self._scope.background and (self._all_eager or self._last_counts is not None):
            result = self._step_aside_or_in(forward, args, kwargs)
        else:
            result = self._planned_step(forward, args, kwargs)
        is_long = time.monotonic() - self._started > _LONG_RUN
        if (
            background.pending
            and (not host.jobs.run_when_idle(background) or is_long)
            and not loan.low_memory
        ):
            background.catch_up(idle=False)
        return result

    def _step_aside_or_in(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Where nothing is ready, the units note what is needed. After that they only cost time."""
        try:
            form = form_of((args, kwargs))
        except RecursionError:  # other nodes can put anything there
            return self._planned_step(forward, args, kwargs)
        if form in self._all_eager:
            self._engine.status.count(self._all_eager[form])
            return forward(*args, **kwargs)
        self._last_counts = None
        result = self._planned_step(forward, args, kwargs)
        if self._last_counts is not None:
            self._all_eager[form] = self._last_counts
        return result

    def _planned_step(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._plan is None or self._plan.changed():
            try:
                self._plan = Plan(self._model, self._family, self._host)
            except Exception as error:  # a model can be any Python at all
                self._plan = None
                self.skip(f"its structure could not be read ({summary(error)})")
        if self._plan is None:
            return forward(*args, **kwargs)
        call = self._pure_call(self._plan, (args, kwargs))
        was_low = self._loan.low_memory
        try:
            return self._step(self._plan, forward, (args, kwargs), call)
        except Exception as error:
            # Only a step that runs nobody else's code can be run a second time unnoticed.
            if was_low or isinstance(call, str) or not is_out_of_memory(error):
                raise
        self._loan.release_optional_memory()
        return self._step(self._plan, forward, call.rebuild(), call)

    def _pure_call(self, plan: Plan, arguments: Arguments) -> Call | str:
        """The step's arguments if it is a function of them alone, or else the reason."""
        if not self._family.replayable:
            return "it is not known to be safe for this model"
        try:
            return plan.patched or Call(self._host.code.step_arguments(arguments))
        except Unsupported as error:
            return str(error)

    def _step(
        self, plan: Plan, forward: Callable[..., Any], arguments: Arguments, call: Call | str
    ) -> Any:
        step, loan, graphs = self._new_step(plan, arguments), self._loan, self._kept.graphs
        step.is_pure = isinstance(call, Call)
        with ExitStack() as stack:
            stack.callback(self._finish, plan, step)
            try:
                loan.hold(plan, stack)
            except Unsupported as error:
                self.skip(str(error))
                return forward(*arguments[0], **arguments[1])
            obstacle = call if isinstance(call, str) else self._replay_obstacle()
            pure = call if isinstance(call, Call) and obstacle is None else None
            repack = self._options.uses("copies") and not isinstance(step.convolutions, str)

            # The usual step of a repeated job is a replay, which needs no unit to have its weights.
            is_current = loan.refresh(plan, repack=repack, whole=step.is_pure)
            if is_current and pure and (result := graphs.replay(step, pure)) is not None:
                self.report.replay = "on"
                return result

            loan.hand_out(plan, repack=repack)
            if self._options.uses("attention"):
                own_kernel = self._options.uses("kernels")
                stack.enter_context(self._engine.attention.active(own_kernel=own_kernel))
            stack.enter_context(self._engine.fused.active(self._options.uses("kernels")))
            stack.enter_context(step.int8.active())
            renew = None if step.is_pure else partial(loan.renew, plan, repack=repack)
            launch = partial(self._launch, plan, forward, renew)
            if pure is not None and loan.resident:
                first = partial(launch, step, arguments)
                result, self.report.replay = graphs.run(step, pure, first, launch)
                return result

            if loan.resident and self._family.replayable and not self._replay_obstacle():
                step.block_graphs = self._kept.block_graphs
            result = launch(step, arguments)
            how = "by block" if step.counts["block_replays"] else "off"
            self.report.replay = f"{how}: {obstacle or _why_not_resident(plan)}"
            return result

    def _new_step(self, plan: Plan, arguments: Arguments) -> Step:
        convolutions: Any = "WARMSTART_DISABLE turns kernels off"
        obstacle = None
        if self._family.rewrites and self._options.uses("kernels"):
            obstacle = self._kernel_obstacle()
            convolutions = obstacle or self._engine.convolutions(self._host.device)
        self._pacer.begin_step()
        return Step(
            host=self._host,
            options=self._options,
            scope=self._scope,
            regions=self._engine.regions,
            flags=precision.flags(),
            fusions=self._fusions,
            int8=Int8Step(
                self._engine.int8,
                self._host.weights.int8_linear(),
                own_kernels="int8" in self._fusions,
            ),
            pacer=self._pacer,
            convolutions=convolutions,
            verdicts=self._engine.verdicts,
            usual_layout=plan.patched is not None or self._host.code.shows_activations(arguments),
            release_optional_memory=self._loan.release_optional_memory,
            capture_blocker=obstacle,
        )

    def _kernel_obstacle(self) -> str | None:
        host, kept = self._host, self._kept
        dtype = host.compute_dtype or next(self._model.parameters()).dtype
        if dtype not in self._no_kernels:
            kept.norms = norms_of(self._model) if kept.norms is None else kept.norms
            builds = self._engine.kernel_builds
            self._no_kernels[dtype] = builds.obstacle(host, dtype, kept.norms, self._scope)
        return self._no_kernels[dtype]

    def _launch(
        self,
        plan: Plan,
        forward: Callable[..., Any],
        renew: Callable[[Unit], None] | None,
        step: Step,
        arguments: Arguments,
    ) -> Any:
        def call(unit: Unit, eager: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if self._kept.depth > 1:
                return eager(*args, **kwargs)
            if renew is not None:
                renew(unit)
            return unit.call(step, eager, args, kwargs)

        with together(Override(unit.module, "forward", partial(call, unit)) for unit in plan.units):
            result = forward(*arguments[0], **arguments[1])
        if not self._family.rewrites:
            return result
        results = Call(result)
        return results.with_tensors([tensor.contiguous() for tensor in results.tensors]).rebuild()

    def _replay_obstacle(self) -> str | None:
        if self._host.device.type != "cuda":
            return "it needs a CUDA device"
        if not self._options.uses("graphs"):
            return "WARMSTART_DISABLE turns graphs off"
        return None

    def _finish(self, plan: Plan, step: Step) -> None:
        self._engine.queue.rest()
        self._engine.status.count(step.counts)
        self._kept.update_report()
        if not plan.units:
            self.skip("it has no repeated blocks")
        if step.outcomes:
            outcomes.note_blocks(self.report, self._engine.status, step, plan.units)
            awaited = {*self._scope.eager_calls.values(), *filter(None, self._no_kernels.values())}
            self._last_counts = step.counts if set(step.outcomes.values()) <= awaited else None


def _why_not_resident(plan: Plan) -> str:
    if any(unit.held is not None and not unit.held.capturable for unit in plan.units):
        return "no CUDA graph can hold the host's operator for its quantised layers"
    return "the weights are not all ready in VRAM"


def rules_everything_out(device: torch.device) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are being recorded"
    if reason := toolchain.missing_backend(device):
        return reason
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "the host is capturing a graph of its own"  # which any wait of ours would void
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if modules.has_global_hooks():
        return "a forward hook is registered for all modules"
    if mode := modules.foreign_mode():
        return f"other code intercepts torch's functions ({mode})"
    return None
