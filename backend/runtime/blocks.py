"""Runs the parts of a model on borrowed weights: as compiled code, or as they are.

In a step that runs other people's code, each unit looks at its guards just before it runs. For a
UNet that costs a few milliseconds of Python.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import (
    AbstractContextManager,
    nullcontext,
    suppress,
)
from functools import cached_property, partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ..base.errors import (
    NoCode,
    OutOfRoom,
    Unsupported,
)
from ..graphs.drafts import Launch
from ..host import Host
from ..model import first_call
from ..model.classes import Classes
from ..model.first_call import Block
from ..model.structure import Structure
from ..ops import attention, fp8
from ..ops.callouts import Diverged, Exchange
from ..regions.cache import Unchecked
from ..regions.request import Request, form_of
from ..regions.variant import Variant
from ..torchutil.arguments import Arguments
from ..torchutil.writes import address
from ..weights import narrowing
from ..weights.formats import Packed, Weight, tensors_of
from ..weights.inputs import Weights
from .fallback import or_eager
from .step import Mode, Step

Forward = Callable[..., Any]


class BoundWeights:
    """A block's structure together with the weights that the host has lent it."""

    def __init__(
        self, structure: Structure, given: Sequence[Weight], derived: Tensor | None = None
    ) -> None:
        """`derived` is what a rewrite asked for."""
        self._structure, self.given, self.derived = structure, given, derived
        self.packed = [weight for weight in given if isinstance(weight, Packed)]
        self.narrow = any(map(_is_fp8, given))
        self.capturable = all(weight.capturable for weight in self.packed)

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.given)

    @cached_property
    def twin(self) -> nn.Module:
        return self._structure.twin(self.given)

    def widened(self, dtype: torch.dtype | None) -> "BoundWeights":
        """Plain fp8 is cast outside compiled code, so the same code serves it, on every card."""
        if dtype is None or not self.narrow:
            return self
        wide = iter(fp8.all_widened([*filter(_is_fp8, self.given)], dtype))
        return BoundWeights(self._structure, [next(wide) if _is_fp8(w) else w for w in self.given])


def _is_fp8(weight: Weight) -> TypeGuard[Tensor]:
    return isinstance(weight, Tensor) and weight.itemsize == 1 and weight.is_floating_point()


class BlockCall:
    """One call of a block, which eager can take up wherever compiled code left it."""

    def __init__(self, eager: Forward, arguments: Arguments, exchange: Exchange) -> None:
        self.eager, self.arguments, self.exchange = eager, arguments, exchange
        self.prepared = arguments

    def finish(self, forward: Forward) -> Any:
        return self.exchange.finish(forward, self.arguments, self.prepared)


class Unit:
    """A part of a model that is run as one."""

    is_block = True  # it appears in the status

    def __init__(self, structure: Structure, classes: Classes) -> None:
        self.structure, self.module, self._classes = structure, structure.root, classes
        self._own_classes = classes.watch(map(type, structure.watched))
        self.held: BoundWeights | None = None  # set while the host keeps the weights in place

    def identity(self) -> tuple[object, ...] | None:
        """What a graph of it depends on: where its weights are, and their formats. None if there
        can be no such graph.
        """
        if self.held is None or not self.held.capturable:
            return None
        tensors = (*tensors_of(self.held.given), self.held.derived)
        formats = (weight.describe() for weight in self.held.packed)
        return (*(address(tensor) for tensor in tensors if tensor is not None), *formats)

    def narrow_picks(self, host: Host) -> list[int]:
        """The positions of the weights that it takes in 8 bits, at such a precision."""
        return []

    def call(self, step: Step, eager: Forward, args: Any, kwargs: Any) -> Any:
        """Stands in for the module's `forward`."""
        step.host.jobs.check_cancelled()
        call = BlockCall(eager, (args, kwargs), Exchange(self.structure.callouts.values()))
        try:
            fast, note = partial(self._guarded, step, call), partial(self._note_eager, step)
            return or_eager(fast, note, partial(call.finish, eager))
        finally:
            call.exchange.close()

    def _guarded(self, step: Step, call: BlockCall) -> Any:
        if self.structure.problem is not None:
            raise Unsupported(self.structure.problem)
        if step.mode is Mode.OPEN and (self.structure.changed() or self._own_classes.changed()):
            raise Unsupported("other code changed it in the middle of a step")
        return self._run(step, call)

    def _run(self, step: Step, call: BlockCall) -> Any:
        raise NotImplementedError

    def _note_eager(self, step: Step, error: Unsupported) -> None:
        if step.mode is Mode.CAPTURE:  # eager may run other people's code, a second time
            raise error
        self._note_slow(step, error)
        step.capture_blocker, step.fell_back = str(error), True
        if isinstance(error, OutOfRoom):
            step.run.release_optional_memory()

    def _note_slow(self, step: Step, error: Unsupported) -> None:
        if self.is_block:
            step.outcomes[id(self.module)] = str(error)
            step.counts["eager_calls"] += 1
            if isinstance(error, NoCode) and error.for_now:
                step.awaited.add(str(error))

    def _borrowed(self, step: Step, *, private: bool) -> AbstractContextManager[BoundWeights]:
        if self.held is not None and not self.held.narrow:
            return nullcontext(self.held)
        return step.run.borrow(self, private)

    def _own_block(
        self, step: Step, bound: BoundWeights, eager: Forward, inner: Sequence[nn.Module] = ()
    ) -> Block:
        """What a first call is compared with. Blocks in the `inner` lists are left out."""
        replaced: dict[nn.Module, nn.Module] = {blocks: nn.ModuleList() for blocks in inner}
        if step.options.narrows:  # the host has no block with such weights
            return first_call.own_block(bound.twin, bound.twin.forward, replaced)
        replaced |= {layer: self.structure.opaque_twin(layer) for layer in self.structure.callouts}
        return first_call.own_block(self.module, eager, replaced)


class Region(Unit):
    """A block that runs as compiled code."""

    _narrow_picks: list[int] | None = None

    def call(self, step: Step, eager: Forward, args: Any, kwargs: Any) -> Any:
        replays = step.counts["block_replays"]
        result = super().call(step, eager, args, kwargs)
        if step.mode is not Mode.CAPTURE and step.counts["block_replays"] == replays:
            step.run.pacer.keep_close()
        return result

    def narrow_picks(self, host: Host) -> list[int]:
        if self._narrow_picks is None:
            self._narrow_picks = narrowing.picks(
                self.module, self.structure.slots, host.layers.is_plain_linear
            )
        return self._narrow_picks

    def _run(self, step: Step, call: BlockCall) -> Any:
        call.prepared = step.host.code.block_arguments(self.module, call.arguments, call.exchange)
        if split := tuple(call.exchange.callouts):
            step.capture_blocker = f"{split[0]} runs inside a block"
            if step.mode is Mode.CAPTURE:
                raise Unsupported(step.capture_blocker)
        # Before borrowing, which would fetch streamed weights that eager then fetches again.
        if (known := step.run.scope.eager_calls) and (lack := known.get(self._key(call))):
            raise NoCode(lack[0], for_now=lack[1])
        with suppress(Unchecked):
            return self._on_weights(step, call, split=bool(split), checking=False)
        return self._on_weights(step, call, split=bool(split), checking=True)

    def _on_weights(self, step: Step, call: BlockCall, *, split: bool, checking: bool) -> Any:
        known = step.run.scope.eager_calls
        with self._borrowed(step, private=split or checking) as bound:
            try:
                own = self._own_block(step, bound, call.eager) if checking else None
                with step.with_own_guards(not bound.packed):  # those may run the host's code
                    return self._compiled(step, call, bound, own)
            except (NoCode, Diverged) as error:
                passing = isinstance(error, NoCode) and error.for_now
                if isinstance(error, NoCode) and (passing or self.held is None):
                    known[self._key(call)] = str(error), passing
                if self.held is None or self.structure.unguarded or passing or bound.packed:
                    raise
                self._note_slow(step, error)
            # What remains without compiled code: the fastest attention, and a replayable call.
            with nullcontext() if split else attention.redirected():
                return call.finish(bound.twin.forward)

    def _key(self, call: BlockCall) -> Hashable:
        return id(self), form_of(call.prepared)

    def _compiled(self, step: Step, call: BlockCall, bound: BoundWeights, own: Block | None) -> Any:
        if not step.options.uses("regions"):
            raise NoCode("WARMSTART_DISABLE turns regions off")
        run, split = step.run, tuple(call.exchange.callouts)
        request = Request(
            self.structure, call.prepared, bound.weights, host=run.host, classes=self._classes,
            flags=step.flags, run=run.scope, callouts=split,
            may_stop=bool(split) or self.held is None, own_block=own,
            unchanged=() if step.mode is Mode.OPEN else step.provenances,
        )  # fmt: skip
        # A hook may skip its block, which a range would have run already.
        is_alone = not (self.structure.callouts or self.structure.is_wrapped)
        replayable = step.ranges and bound is self.held and is_alone
        replay = partial(self._replayed, step, bool(split)) if replayable else None
        before = run.operators.host_calls
        try:
            with call.exchange.serving(call.arguments, call.prepared) if split else nullcontext():
                result, provenance = run.regions.run(request, replay)
        finally:
            step.counts["callouts"] += call.exchange.answered + run.operators.host_calls - before
        if split:
            step.callouts[id(self.module)] = split
        step.counts["compiled_calls"] += 1
        step.outcomes.setdefault(id(self.module), None)
        step.provenances.add(provenance)
        return result

    def _replayed(
        self,
        step: Step,
        is_split: bool,
        variant: Variant,
        sizes: tuple[int, ...],
        function: Callable[..., Any],
        inputs: list[Tensor],
    ) -> Any:
        if step.ranges is None or (is_split and not variant.scopes):
            return function(*inputs)
        site, scopes = (step.numbers[self], None), variant.scopes if is_split else ()
        before = step.ranges.replayed
        result = step.ranges.run(
            Launch(site, (variant, sizes), function, variant.mutated, scopes), inputs
        )
        step.counts["block_replays"] += step.ranges.replayed - before
        return result


class Layer(Unit):
    """A single layer between blocks. It runs as it is, on weights that a replay can trust."""

    is_block = False

    def _run(self, step: Step, call: BlockCall) -> Any:
        if self.held is None:
            raise Unsupported("its weights are not resident")
        return call.finish(self.held.twin.forward)
