"""What the units of one denoising step share, and what they report back."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..base.options import Options
from ..guards.provenance import Provenance, Verdict
from ..host import Host
from ..ops.channels_last import ChannelsLast
from ..ops.int8 import Int8Step
from ..regions.cache import Regions
from ..regions.request import RunScope
from ..torchutil.precision import Flags
from .pacing import Pacer

if TYPE_CHECKING:
    from ..graphs.blocks import BlockGraphs


@dataclass
class Step:
    host: Host
    options: Options
    scope: RunScope
    regions: Regions
    flags: Flags
    fusions: tuple[str, ...]
    int8: Int8Step
    pacer: Pacer
    #: The channels-last operations, or the reason why there are none.
    convolutions: ChannelsLast | str
    #: By structure: whether its rewrite matched the host's own block.
    verdicts: dict[object, Verdict]
    usual_layout: bool  # other code looks at feature maps, so they leave each unit contiguous
    release_optional_memory: Callable[
        [], None
    ]  # gives up all optional memory, for the rest of the run
    #: Set if the step cannot be replayed whole, but its blocks can.
    block_graphs: "BlockGraphs | None" = None
    capturing: bool = False
    #: No other code runs inside it, so what was true at its start stays true.
    is_pure: bool = False

    counts: Counter[str] = field(default_factory=Counter)
    #: By the id of each block that ran: None, or why it ran the slower way.
    outcomes: dict[int, str | None] = field(default_factory=dict)
    provenances: set[Provenance] = field(default_factory=set)
    #: Why a graph of this step would be unsafe, or would keep a slow path that is about to go.
    capture_blocker: str | None = None
