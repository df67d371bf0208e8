"""Tells the user if a job used what one of our nodes returned, and none of our code was called.

A pack can build a new patcher or VAE from the parts of ours, or sample in a way of its own. Then we
hear of nothing, so the job's record is read afterwards, when someone asks for the status.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..comfyui.jobs import SIDE_JOB, job_queue
from ..comfyui.listener import Job
from ..comfyui.prompts import links, output_types, upstream
from ..comfyui.services import services

_REASONS = {
    "MODEL": "a node after Compile Model has made a new MODEL of it, or samples in its own way",
    "VAE": "a node after VAE Speedup has made a new VAE of it, or calls its model directly",
}
_RESULTS = frozenset({"LATENT", "IMAGE", "AUDIO"})
#: Outputs of these types hold nothing else that could be ours.
_PLAIN = _RESULTS | {"MODEL", "VAE", "SIGMAS", "CONDITIONING", "CLIP", "INT", "FLOAT", "STRING"}


class _Returned(NamedTuple):
    kind: str
    model: "weakref.ref[Any]"  # the one inside its patcher
    workflow: str | None
    class_type: str | None  # in the next workflow, its id may be that of another node


class LostModels:
    """A `kind` is "MODEL" or "VAE"."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._nodes: dict[str, _Returned] = {}
        self._settled: deque[tuple[str | None, str]] = deque(maxlen=64)  # jobs and kinds

    def note_return(self, job: Job, node: str, kind: str, patcher: Any) -> None:
        class_type = (job.prompt or {}).get(node, {}).get("class_type")
        self._nodes[node] = _Returned(kind, weakref.ref(patcher.model), job.workflow, class_type)

    def note_use(self, job: Job, kind: str) -> None:
        if (job.id, kind) not in self._settled:
            self._settled.append((job.id, kind))

    def look_at_last_job(self) -> None:
        if not self._nodes:
            return
        with job_queue().mutex:
            job_id, record = next(reversed(job_queue().history.items()), (None, None))
        with self._lock:
            kinds = [kind for kind in _REASONS if (job_id, kind) not in self._settled]
            self._settled.extend((job_id, kind) for kind in kinds)
        if kinds and record is not None and record["status"]["completed"]:
            self._look(job_id, record, kinds)

    def _look(self, job_id: str | None, record: Any, kinds: list[str]) -> None:
        import comfy.model_management

        _, _, graph, extra, outputs, *_ = record["prompt"]
        cached = dict(record["status"]["messages"]).get("execution_cached", {}).get("nodes", ())
        executed = set() if SIDE_JOB in extra else upstream(graph, outputs) - set(cached)
        used = comfy.model_management.loaded_models(only_currently_used=True)
        for node, (kind, model, workflow, class_type) in self._nodes.copy().items():
            is_ours = node in graph and graph[node]["class_type"] == class_type
            patcher = next((it for it in used if it is not None and it.model is model()), None)
            if kind in kinds and is_ours and patcher and executed & set(_users(graph, node, kind)):
                _tell(Job(job_id, workflow=workflow), node, kind, patcher)


def _tell(job: Job, node: str, kind: str, patcher: Any) -> None:
    from ..host import family_name
    from ..host.families import family_of

    model, name = getattr(patcher.model, "diffusion_model", patcher.model), type(patcher.model)
    state = services.engine.state_of(
        model, name.__name__, family_of(model).name, patcher.load_device
    )
    state.report.title = family_name(patcher) if kind == "MODEL" else kind
    state.report.kind = kind.lower()
    services.engine.status.note_skipped(state.report, _REASONS[kind])
    services.listener.show_model(job, node, state.report)


def _users(graph: Mapping[str, Any], start: str, kind: str) -> Iterator[str]:
    """The nodes that its output reaches, perhaps inside something else, and that make a result."""
    seen, waiting, others = {start}, [start], _PLAIN - {kind}
    while waiting:
        source = waiting.pop()
        outputs = output_types(graph[source])
        if kind not in outputs and not _RESULTS.isdisjoint(outputs):
            yield source
            continue
        carrying = [[source, n] for n, output in enumerate(outputs) if output not in others]
        for node, spec in graph.items():
            if node not in seen and any(link in carrying for link in links(spec)):
                seen.add(node)
                waiting.append(node)
