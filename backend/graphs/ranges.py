"""Replays a step's blocks by ranges, where the step cannot be one graph. It suits any model.

A range is a row of calls that hand their results on untouched. Other code between them, such as a
patch that changes the feature map, ends it. Where a replay's forecast fails, the block runs
without a graph, and from then on a range begins there.
"""

import weakref
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from ..base.status import Replay
from ..host import Host
from ..torchutil.arguments import Form, form_of_tensor, is_dense
from . import range_graph
from .cache import GraphCache, Outcome, Shape
from .drafts import Draft, Launch, Learner, Place, Site
from .pacing import Pacer
from .replay import RangeReplay, WeightWatch

_LARGEST_INPUT = 2**24  # elements; beyond it the GPU takes longer than Python
_MOST_CAPTURES = 3  # of one range in a run; beyond it, its forecasts keep failing


class UnitWeights(Protocol):
    """Both take a unit's number, and give None if its weights are not held in place."""

    def latest(self, number: int) -> WeightWatch | None:
        """It may have begun long ago."""

    def fresh(self, number: int) -> WeightWatch | None:
        """Brings the weights up to date. They have not changed yet."""


class Ranges:
    """For one step."""

    def __init__(
        self, cache: GraphCache, shape: Shape, weights: UnitWeights, host: Host, pacer: Pacer
    ) -> None:
        self._cache, self._shape, self._weights = cache, shape, weights
        self._host, self._pacer = host, pacer
        #: Why no range is captured in this step, if so.
        self.hindrance = cache.hindrance(shape, host)
        self.replayed = 0  # calls
        self._learner = Learner(shape.drafts)
        self._replay: RangeReplay | None = None
        self._name: Hashable = None  # of its graph
        self._seen: dict[Site, list[weakref.ref[Tensor]]] = {}  # inputs, in the order of the calls
        self._is_inside = False
        self._counting = ExitStack()  # the memory of its captures, until it ends

    def run(self, launch: Launch, inputs: Sequence[Tensor]) -> Any:
        """`launch.function(*inputs)`."""
        if self._is_inside:  # a patch has called another block, which would overwrite our tensors
            return launch.function(*inputs)
        self._is_inside = True
        try:
            if launch.site in self._seen:  # a block that is called again counts as another
                launch = launch._replace(site=(launch.site[0], (launch.site[1], len(self._seen))))
            self._seen[launch.site] = list(map(weakref.ref, inputs))
            if self._replay is not None and not self._replay.fits(launch, inputs):
                self._break()
            replay, self._replay = self._replay or self._begin(launch), None
            if replay is None:
                return self._without_graph(launch, inputs)
            result = replay.take_turn(inputs)
            self._replay = replay if replay.expected else None
            self.replayed += 1
            return result
        finally:
            self._is_inside = False

    def close(self) -> None:
        """After a step that did not fail."""
        self._learner.close()
        self._cache.statics.kept |= self._learner.kept()
        if self._replay is not None:
            self._break()
        self._counting.close()

    def _break(self) -> None:
        assert self._replay is not None and self._replay.expected is not None
        self._shape.breaks.add(self._replay.expected.site)
        self._replay = None
        self._cache.drop(self._shape, self._name)

    def _begin(self, launch: Launch) -> RangeReplay | None:
        shape, name = self._shape, (launch.site, launch.kind)
        if name not in shape.graphs:
            if shape.pays and name in shape.drafts and not self.hindrance:
                self._capture(name, shape.drafts.pop(name))
            if name not in shape.graphs:
                return None
        self._learner.close()
        if (replay := self._start(shape.graphs[name])) is None:
            self._cache.drop(shape, name)
        self._name = name
        return replay

    def _start(self, graph: range_graph.RangeGraph) -> RangeReplay | None:
        if busy := [output.site for output in graph.outputs.values() if not output.is_free()]:
            self._cache.statics.kept.update(busy)
            return None
        given = self._given(graph.given, graph.forms)
        replay = RangeReplay(graph, self._cache.statics, self._weights.fresh)
        self._pacer.keep_close()
        return replay if given is not None and replay.begin(given) else None

    def _capture(self, name: Hashable, draft: Draft) -> None:
        self._shape.captures[name] += 1
        if self._shape.captures[name] > _MOST_CAPTURES:
            return
        watches = ((self._weights.fresh(it.site[0]), it.weights) for it in draft.members)
        given = self._given(draft.given, draft.forms)
        if given is not None and all(now and now.identity == then for now, then in watches):
            if self._cache.takes_memory(self._shape):
                self._counting.enter_context(self._cache.counting_memory(self._host))
            make = partial(range_graph.capture, self._cache, self._shape, draft, given)
            outcome = self._cache.add(self._shape, name, make, self._host, what="blocks")
            self.hindrance = outcome if outcome.replay is Replay.OFF else None

    def _given(self, places: dict[int, Place], forms: Sequence[Form]) -> dict[int, Tensor] | None:
        """By value. If the step has not shown one of them, a later member cannot follow."""
        given = {}
        for value, (site, index) in places.items():
            inputs = self._seen.get(site, ())
            tensor = inputs[index]() if index < len(inputs) else None
            if tensor is None or form_of_tensor(tensor) != forms[value]:
                return None
            given[value] = tensor
        return given

    def _without_graph(self, launch: Launch, inputs: Sequence[Tensor]) -> Any:
        weights = None if self.hindrance else self._weights.latest(launch.site[0])
        if weights is None or not (inputs and all(map(self._suits, inputs))):
            self._learner.close()
            return launch.function(*inputs)
        may_follow = weights.sees_writes and launch.site not in self._shape.breaks
        return self._learner.run(
            launch, inputs, weights.identity, self._earlier, may_follow=may_follow
        )

    def _suits(self, tensor: Tensor) -> bool:
        on_device = tensor.device == self._cache.device and type(tensor) is Tensor
        return on_device and 0 < tensor.numel() <= _LARGEST_INPUT and is_dense(tensor)

    def _earlier(self, tensor: Tensor, start: Site) -> Place | None:
        for site, inputs in self._seen.items():
            if site == start:
                break
            for index, seen in enumerate(inputs):
                if seen() is tensor:
                    return site, index
        return None

    def outcome(self, verdict: Outcome | None) -> Outcome:
        if self.replayed:
            return Outcome(Replay.BY_BLOCK)
        return verdict or self.hindrance or Outcome(Replay.WAITING, "its ranges are not known yet")
