"""Keeps the units of one run supplied with weights, and lets go of them when memory is short."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack

from ..base.errors import Unsupported, is_out_of_memory, summary
from ..base.options import Options
from ..host import Host
from .blocks import Unit
from .engine import Engine, ModelState
from .plan import Plan
from .supply import Supply, unbind


class WeightBindings:
    """Each step calls `hold`, then `refresh`, and `hand_out` unless it is replayed.

    If other code runs inside the step, it also calls `renew` before each unit. A unit that is
    handed nothing borrows its own weights for each call.
    """

    def __init__(self, engine: Engine, state: ModelState, host: Host, options: Options) -> None:
        self._engine, self._state, self._host, self._options = engine, state, host, options
        self.resident = False  # every unit has its weights, as a capture needs
        self.low_memory = False  # memory ran out, so nothing is held or copied any more
        #: The plan and the epoch of the weights: those of this step, and those that the units have.
        self._held: Hashable = None
        self._handed_out: Hashable = None

    def hold(self, plan: Plan, step_end: ExitStack) -> None:
        """Has the host keep the weights in place, if they fit. Raises `Unsupported`."""
        epoch = self._epoch(step_end)
        if epoch is None or (self._state.holds_memory and self._host.memory.under_pressure()):
            self._give_way(plan)
        self._held = None if epoch is None else (plan.token, epoch)

    def refresh(self, plan: Plan, *, repack: bool, whole: bool) -> bool:
        """Whether our copies, and so the graphs that read them, now have this step's weights.

        Without `whole`, weights that were written to are left for `renew`.
        """
        if whole and self._is_filled() and plan.origins.changed():
            self._state.filled_for = None
        if self._held is not None and not self._is_filled():
            self._bind(plan, repack)
        return self._is_filled()

    def hand_out(self, plan: Plan, *, repack: bool) -> None:
        if self._is_filled() and self._held != self._handed_out:
            self._bind(plan, repack)

    def renew(self, plan: Plan, unit: Unit, *, repack: bool) -> None:
        """Gives the unit its weights again, if other code has changed them."""
        if unit.held is None:
            return
        current = plan.patched is None or self._host.weights.is_current(unit.structure.slots)
        if current and not plan.origins.changed_for(unit):
            return
        before, unit.held = unit.identity(), None
        if not self.low_memory:
            self._supply(plan, [unit], repack, filled=False)
        if unit.identity() != before:  # the next step sees which graphs still hold
            self._state.filled_for = None

    def release_optional_memory(self) -> None:
        """Gives up all optional memory on the device, for the rest of the run."""
        self._engine.status.say_once("VRAM ran out, so the run goes on without graphs and copies.")
        self.low_memory = True
        self._engine.backlog.give_way(self._host.device)
        self._engine.release_all(self._host.device)

    def end(self, plan: Plan | None) -> None:
        if plan is not None:
            self._take_back(plan)
        if not self._host.memory.may_keep_between_runs():
            self._state.release()

    def _epoch(self, step_end: ExitStack) -> Hashable | None:
        if self.low_memory:
            return None
        if self._options.precision == "fp8":
            return "fp8", self._host.weights.epoch()
        return step_end.enter_context(self._host.weights.hold())

    def _is_filled(self) -> bool:
        return self._held is not None and self._held == self._state.filled_for

    def _bind(self, plan: Plan, repack: bool) -> None:
        state = self._state
        filled, state.filled_for = self._is_filled(), None
        if not self._supply(plan, plan.units, repack, filled=filled):
            return
        if self._options.precision != "fp8" or not filled:
            state.copies.commit()
        identity = plan.identity()
        state.keep_graphs_for(identity)
        self._handed_out = state.filled_for = self._held
        self.resident = identity is not None

    def _supply(self, plan: Plan, units: Sequence[Unit], repack: bool, *, filled: bool) -> bool:
        """With `filled`, our copies already have the weights of this epoch. False if it failed."""
        state = self._state
        supply = Supply(plan, self._host, state.copies)
        try:
            if self._options.precision == "fp8":
                state.pristine.release()
                if not filled:
                    supply.copy_in_fp8(units)
                supply.bind_in_fp8(units)
            else:
                state.copies.groups.clear()
                supply.bind(units, repack=repack)
        except Exception as error:
            if not isinstance(error, Unsupported) and not is_out_of_memory(error):
                raise
            self._engine.status.say_once(f"weights are borrowed block by block: {summary(error)}.")
            self.low_memory = True
            self._give_way(plan)
            return False
        return True

    def _give_way(self, plan: Plan) -> None:
        self._take_back(plan)
        self._engine.release_all(self._host.device)

    def _take_back(self, plan: Plan) -> None:
        unbind(plan.units)
        self._handed_out, self.resident = None, False
