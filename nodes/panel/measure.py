"""Makes the job that measures eager: an earlier job again, as far as the node that sampled."""

import sys
import uuid
from typing import Any

from ..comfyui.jobs import MEASURE, Job, job_queue
from ..comfyui.services import services


def eager_job(row: int, origin: Job | None) -> dict[str, Any]:
    """A body for ComfyUI's `POST /prompt`. Raises `ValueError` with the reason if there is none."""
    if origin is None or origin.id is None:
        raise ValueError("that model is no longer loaded. Run its workflow again")
    if services.engine.queue.pending:
        raise ValueError("a compile would slow the measurement. Wait until it is over")
    record = job_queue().get_history(prompt_id=origin.id).get(origin.id)
    if record is None:
        raise ValueError("its job has not finished, or was cleared from the history")
    prompt = {
        node: {"class_type": spec["class_type"], "inputs": dict(spec["inputs"])}
        for node, spec in record["prompt"][2].items()
    }
    if origin.node not in prompt:
        raise ValueError("the node that ran it was made by another node, and cannot run alone")
    spec = prompt[origin.node]
    if getattr(sys.modules["nodes"].NODE_CLASS_MAPPINGS[spec["class_type"]], "OUTPUT_NODE", False):
        raise ValueError("the node that ran it also writes results, which must not be replaced")
    # The node ignores this input. ComfyUI's cache does not, so the node runs again, and its result
    # is never taken for that of a real job.
    spec["inputs"][MEASURE] = uuid.uuid4().hex
    prompt[MEASURE] = {"class_type": "PreviewAny", "inputs": {"source": [origin.node, 0]}}
    return {
        "prompt": prompt,
        "partial_execution_targets": [MEASURE],
        "extra_data": {MEASURE: {"node": origin.node, "row": row}, "preview_method": "none"},
    }
