"""How a run that may not wait gets what is not ready: it orders that, and goes on without it."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from ..kernels.binaries import Form
from ..kernels.library import Library
from .tuning import Question, Tuner


class Orders(Protocol):
    """One run's. What it orders serves later runs, so that its picture has one set of bits."""

    #: It differs between two runs if an order has ended in between.
    edition: int

    def is_late(self, wanted: Hashable) -> bool:
        """Whether that form or answer is on order, or was when the run began."""

    def build(self, library: Library, forms: Sequence[Form]) -> None:
        """The library gets each form's binary, or the reason why it has none."""

    def measure(self, tuner: Tuner, question: Question, trial: dict[str, Any]) -> None:
        """The tuner gets the answer. `trial` is for `attention_trial.run`."""
