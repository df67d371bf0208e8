"""What ComfyUI's queue is running, and when it is safe to call CUDA from another thread."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from server import PromptServer

from warmstart.base.status import Word

from .listener import Job

#: In the extra data of a job that the panel made. It marks nodes as `brief` and as `without`.
SIDE_JOB = "warmstart_side_job"


class Stage(Word):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    CANCELLED = "cancelled"
    FAILED = "failed"


class Outcome(NamedTuple):
    stage: Stage
    seconds: float = 0.0  # once it is done
    error: str = ""


def server() -> Any:
    """None for scripts, which load nodes without one."""
    return getattr(PromptServer, "instance", None)


def job_queue() -> Any:
    return getattr(server(), "prompt_queue", None)


def current_job() -> Job:
    """Call it on the thread that executes nodes."""
    if job_queue() is None:
        return Job()
    from comfy_execution.utils import get_executing_context

    context = get_executing_context()
    for _, job_id, prompt, extra, *_ in list(job_queue().currently_running.values()):
        if context is not None and context.prompt_id == job_id:
            node, workflow = context.node_id, _dig(extra, "extra_pnginfo", "workflow", "id")
            brief, without = (_dig(extra, SIDE_JOB, it, node) for it in ("brief", "without"))
            return Job(
                job_id, node, workflow and str(workflow), prompt, SIDE_JOB in extra,
                bool(brief), bool(without),
            )  # fmt: skip
    return Job()


def outcome(job_id: str | None) -> Outcome | None:
    """None if ComfyUI does not know the job: it was never posted, or has been deleted."""
    queue = job_queue()
    with queue.mutex:
        if any(item[1] == job_id for item in queue.queue):
            return Outcome(Stage.QUEUED)
        if any(item[1] == job_id for item in queue.currently_running.values()):
            return Outcome(Stage.RUNNING)
        if (record := queue.history.get(job_id)) is None:
            return None
    events = dict(record["status"]["messages"])
    if end := events.get("execution_success"):
        start = events["execution_start"]
        return Outcome(Stage.DONE, (end["timestamp"] - start["timestamp"]) / 1000)
    if error := events.get("execution_error"):
        cause = error["exception_message"].strip().partition("\n")[0]
        return Outcome(Stage.FAILED, error=f"{error['node_type']} failed: {cause}")
    return Outcome(Stage.CANCELLED)


def last_prompt() -> dict[str, Any]:
    """Of the user's last job once the queue has run. ComfyUI's cache then holds its results."""
    queue = job_queue()
    with queue.mutex:
        newest_first = itertools.chain(
            sorted(queue.queue, key=lambda item: -item[0]),
            queue.currently_running.values(),
            (record["prompt"] for record in reversed(queue.history.values())),
        )
        return next((item[2] for item in newest_first if SIDE_JOB not in item[3]), {})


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


def poll(name: str, seconds: float, look: Callable[[], bool], failed: Callable[[], object]) -> None:
    """Calls `look` on a new thread until it returns False. If it raises, `failed` is called."""

    def loop() -> None:
        try:
            # CUDA calls during an exit can abort it.
            while threading.main_thread().is_alive() and look():
                time.sleep(seconds)
        except BaseException:
            failed()
            raise

    threading.Thread(target=loop, name=name, daemon=True).start()
