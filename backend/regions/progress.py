"""How far one model's compiles are, and where its code came from."""

from typing import Any

from ..compiler.queue import Job


class CompileProgress:
    """Written by the sampling thread and read by any other."""

    def __init__(self) -> None:
        self._jobs: tuple[Job, ...] = ()
        #: None until compiled code has run. False once any of it was compiled by this process.
        self.from_store: bool | None = None

    def note_job(self, job: Job) -> None:
        if job not in self._jobs:
            self._jobs = (*self._jobs, job)

    def note_use(self, from_store: bool) -> None:
        self.from_store = from_store and self.from_store is not False

    def begin_run(self) -> None:
        """The count starts again once all its compiles are over."""
        if all(job.result.done() for job in self._jobs):
            self._jobs = ()

    def snapshot(self) -> dict[str, Any]:
        jobs = self._jobs
        return {
            "compiles_finished": sum(job.result.done() for job in jobs),
            "compiles_failed": sum(job.failure is not None for job in jobs),
            "compiles_total": len(jobs),
            "from_store": self.from_store,
        }
