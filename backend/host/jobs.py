"""What the host knows of the job that is running, and of the pauses between jobs."""

from typing import Protocol


class IdleWork(Protocol):
    """Traces and compiles that runs have put off. Never call it during a job."""

    @property
    def pending(self) -> bool: ...

    def catch_up(self) -> bool:
        """For a moment, while no job has been asked for. True if it could go on at once."""

    def begin_job(self) -> None: ...


class Jobs:
    planned_steps: int | None = None  # of this run, if known

    def run_when_idle(self, work: IdleWork) -> bool:
        """True if the host will have it catch up between jobs, and tell it when one begins."""
        return False

    def check_cancelled(self) -> None:
        """Raise the host's own exception if the user has cancelled."""

    def show_progress(self, text: str) -> None:
        """Tell the user what the wait is for."""
