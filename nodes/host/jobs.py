"""Gives the engine ComfyUI's Cancel button, a node's status line and the pauses between jobs."""

from typing import TYPE_CHECKING

import comfy.model_management

from warmstart.host.jobs import IdleWork, Jobs

from ..comfyui import compat
from ..comfyui.compat import Capability, capabilities

if TYPE_CHECKING:
    from ..comfyui.progress import Progress


class ComfyJobs(Jobs):
    def __init__(self, progress: "Progress") -> None:
        self._progress = progress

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
