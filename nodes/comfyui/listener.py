"""How a running job tells the panel what our nodes do."""

from collections.abc import Hashable
from enum import Enum, auto
from typing import Any, NamedTuple

from warmstart.base.status import ModelReport, Word


class Job(NamedTuple):
    id: str | None = None
    node: str | None = None  # the one that is executing, such as a sampler
    workflow: str | None = None  # the frontend's id for it
    prompt: dict[str, Any] | None = None
    is_side_job: bool = False  # the panel made it
    brief: bool = False  # nothing reads this node's result, so a few steps will do
    measuring: bool = False  # this node is to run as it would without Warmstart


class Effort(Enum):
    """What went into one call of a model."""

    USUAL = auto()
    SETTING_UP = auto()  # it waited for a compile, or loaded, checked or captured code
    UNREADY = auto()  # it ran as without us, since its code was on the way


class Call(NamedTuple):
    what: str  # in a user's words
    alike: Hashable  # whatever else its time depends on
    effort: Effort = Effort.USUAL
    is_first: bool = False  # of its run, so ComfyUI may have loaded weights in it


class LineState(Word):
    """Picks the colour of a node's status line. web/types.d.ts lists the same values."""

    STARTING = "starting"
    COMPILING = "compiling"
    COMPILED = "compiled"  # in the background, so no run has used the code yet
    STOPPED = "stopped"
    CACHED = "cached"
    READY = "ready"
    PARTIAL = "partial"
    UNCOMPILED = "uncompiled"


class Listener:
    """Ignores everything, which suits a script. In a server the panel takes its place."""

    def show_text(self, job: Job, node: str, state: LineState, text: str) -> None:
        """The node's line is to say this."""

    def show_model(self, job: Job, node: str, report: ModelReport) -> None:
        """The node's line is to follow this model, and any others that it ran in this job."""

    def add_time(self, job: Job, report: ModelReport, call: Call, milliseconds: float) -> None:
        """Calls are compared only if their `what` and `alike` are equal."""

    def note_forecasts(self, job: Job, skipped: int, calls: int) -> None:
        """Of a sampler's calls for a prediction, this many never came to a model."""

    def reach(self, waypoint: str, values: list[Any]) -> list[Any]:
        """A side job has come to one of its waypoints. Returns the values to go on with."""
        return values

    def note_return(self, job: Job, node: str, kind: str, patcher: Any) -> None:
        """One of our nodes has returned a "MODEL" or a "VAE" with this patcher."""

    def note_use(self, job: Job, kind: str) -> None:
        """Through one of that kind, the job has come to our code."""

    def look_back(self) -> None:
        """Adds to the status what only the record of the last job shows."""

    def serves(self, client: object) -> bool:
        """Whether this websocket client runs our script, and so draws the lines itself."""
        return False
