"""How a running job tells the panel what our nodes do."""

from typing import Any, NamedTuple

from warmstart.base.status import ModelReport, Word


class Job(NamedTuple):
    id: str | None = None
    node: str | None = None  # the one that is executing, such as a sampler
    workflow: str | None = None  # the frontend's id for it
    measuring: bool = False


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

    def add_time(
        self, job: Job, report: ModelReport, what: str, way: object, milliseconds: float
    ) -> None:
        """One call of a model. Times are compared if `what` is equal, and pooled if `way` is."""

    def note_return(self, job: Job, node: str, kind: str, patcher: Any) -> None:
        """One of our nodes has returned a "MODEL" or a "VAE" with this patcher."""

    def note_use(self, job: Job, kind: str) -> None:
        """Through one of that kind, the job has come to our code."""

    def look_back(self) -> None:
        """Adds to the status what only the record of the last job shows."""

    def serves(self, client: object) -> bool:
        """Whether this websocket client runs our script, and so draws the lines itself."""
        return False
