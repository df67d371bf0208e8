"""Gives the engine ComfyUI's Cancel button, a node's status line and the pauses between jobs."""

from typing import TYPE_CHECKING

import comfy.model_management

from warmstart.host.jobs import IdleWork, Jobs, Position
from warmstart.torchutil.arguments import Arguments

from ..comfyui import compat
from ..comfyui.compat import Capability, capabilities
from .code import options_among

if TYPE_CHECKING:
    from ..comfyui.progress import Progress

_ROUNDING = 1e-5  # of a sigma, on its way through a sampler


class ComfyJobs(Jobs):
    def __init__(self, progress: "Progress") -> None:
        self._progress = progress

    def position(self, arguments: Arguments) -> Position:
        """A sampler's second call within a step has a sigma between two of the schedule's."""
        options = next(options_among(arguments), {})
        if "sigmas" not in options or "sample_sigmas" not in options:
            return super().position(arguments)
        sigma = float(options["sigmas"].max())
        passed = sum(
            other >= sigma * (1 - _ROUNDING) for other in options["sample_sigmas"].tolist()
        )
        return Position(max(passed - 1, 0), sigma, tuple(options.get("cond_or_uncond", ())))

    def run_when_idle(self, work: IdleWork) -> bool:
        def start() -> bool:
            from . import background  # late, since it needs a module that ComfyUI may drop

            return background.run_between_jobs(work)

        return capabilities.attempt(Capability.BACKGROUND, start, False)

    def check_cancelled(self) -> None:
        try:
            if capabilities.is_on(Capability.CANCELLING):
                comfy.model_management.throw_exception_if_processing_interrupted()
        except compat.CHANGES as error:  # anything else is the cancel
            capabilities.turn_off(Capability.CANCELLING, error)

    def show_progress(self, text: str) -> None:
        self._progress.working(text)
