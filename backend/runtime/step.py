"""What the blocks of one denoising step share, and what they report back."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch

from ..graphs.cache import GraphCache
from ..graphs.pacing import Pacer
from ..graphs.ranges import Ranges
from ..graphs.step import unrecorded
from ..guards.provenance import Provenance, Verdict
from ..host import Host
from ..ops import context
from ..ops.channels_last import ChannelsLast
from ..ops.context import OperatorContext
from ..regions.cache import Regions
from ..regions.request import RunScope
from ..torchutil import precision


@dataclass(frozen=True, eq=False)
class RunContext:
    """What stays the same throughout a run."""

    host: Host
    scope: RunScope
    regions: Regions
    operators: OperatorContext
    graphs: GraphCache
    pacer: Pacer
    convolutions: Callable[[], ChannelsLast]  # raises `NoCode` if this run goes without them
    verdicts: dict[object, Verdict]  # by structure: whether its rewrite matched the host's block
    release_optional_memory: Callable[[], None]
    borrow: Callable[[Any, bool], AbstractContextManager[Any]]  # `WeightBindings.borrow`


class Mode(Enum):
    PURE = auto()  # no other code runs inside the step, so what was true at its start stays true
    OPEN = auto()  # a patch may change anything at any time, so each block checks its own guards
    CAPTURE = auto()  # a pure step once more, for a CUDA graph


@dataclass(eq=False)
class Step:
    run: RunContext
    mode: Mode
    usual_layout: bool  # other code looks at feature maps, so they leave each block contiguous
    ranges: Ranges | None = None  # if its blocks may be replayed
    numbers: Mapping[Any, int] = field(default_factory=dict)  # of the plan's units
    flags: precision.Flags = field(default_factory=precision.flags)

    counts: Counter[str] = field(default_factory=Counter)
    #: By the id of each block that ran: None, or why it ran the slower way.
    outcomes: dict[int, str | None] = field(default_factory=dict)
    #: By the id of each block that ran compiled around other code: the names of its callouts.
    callouts: dict[int, tuple[str, ...]] = field(default_factory=dict)
    fell_back: bool = False  # a unit ran as the host would run it
    awaited: set[str] = field(default_factory=set)  # those reasons that end with the run
    provenances: set[Provenance] = field(default_factory=set)
    #: Why a graph of this step would be unsafe, or would keep a slow way that is about to go.
    capture_blocker: str | None = None

    def __post_init__(self) -> None:
        self.host, self.options = self.run.host, self.run.scope.options

    @cached_property
    def settings(self) -> Hashable:
        """What decides which kernels are launched, apart from the arguments and the weights."""
        operators, inference = self.run.operators, torch.is_inference_mode_enabled()
        attention = (choice := context.attention.get()) and choice.key
        return self.flags, self.options, attention, operators.edition, inference

    def with_own_guards(self, applies: bool) -> AbstractContextManager[None]:
        """Around a fast form whose guards go into `provenances`."""
        return unrecorded() if applies and self.mode is Mode.CAPTURE else nullcontext()

    def finds_changed(self, guards: Provenance) -> bool:
        """Where no other code runs, they are looked at once in a step."""
        is_known = self.mode is not Mode.OPEN and guards in self.provenances
        return not is_known and guards.changed_state() is not None

    @property
    def is_waiting(self) -> bool:
        """Whether no region had its code yet. Rewrites alone gain less than the units cost."""
        reasons = set(filter(None, self.outcomes.values()))
        return bool(reasons) and reasons <= self.awaited and not self.counts["compiled_calls"]
