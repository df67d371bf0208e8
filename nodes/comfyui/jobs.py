"""What ComfyUI's queue is running, and when it is safe to call CUDA from another thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from server import PromptServer

#: In a job's extra data, it asks for one node to run eagerly and be timed.
MEASURE = "warmstart_measure"


def server() -> Any:
    """None for scripts, which load nodes without one."""
    return getattr(PromptServer, "instance", None)


def job_queue() -> Any:
    return getattr(server(), "prompt_queue", None)


class Job(NamedTuple):
    id: str | None = None
    node: str | None = None  # the one that is executing, such as a sampler
    workflow: str | None = None  # the frontend's id for it
    measuring: bool = False


def current_job() -> Job:
    """Call it on the thread that executes nodes."""
    if job_queue() is None:
        return Job()
    from comfy_execution.utils import get_executing_context

    context = get_executing_context()
    for _, job_id, _, extra, *_ in list(job_queue().currently_running.values()):
        if context is not None and context.prompt_id == job_id:
            workflow = _dig(extra, "extra_pnginfo", "workflow", "id")
            measuring = _dig(extra, MEASURE, "node") == context.node_id
            return Job(job_id, context.node_id, workflow and str(workflow), measuring)
    return Job()


def rows_being_measured() -> list[object]:
    with job_queue().mutex:
        items = [*job_queue().currently_running.values(), *job_queue().queue]
    return [_dig(item[3], MEASURE, "row") for item in items if MEASURE in item[3]]


def _dig(data: Any, *keys: str) -> Any:
    """A job's extra data is whatever JSON its client sent."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


@contextmanager
def between_jobs() -> Iterator[bool]:
    """True if no job runs, and then none starts meanwhile.

    During a job, a CUDA call from another thread could void somebody's capture.
    """
    with job_queue().mutex:
        yield not job_queue().currently_running
