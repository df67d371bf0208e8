"""Tells the user if a job sampled a MODEL from Compile Model, and none of our code was called.

A pack can build a new patcher without ours, or sample in a way of its own. Then we hear of nothing,
so the job's record is read afterwards, when someone asks for the status.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from ..comfyui.jobs import job_queue
from ..comfyui.listener import Job
from ..comfyui.services import services

REASON = "a node after Compile Model has made a new MODEL of it, or samples in a way of its own"
_RESULTS = frozenset({"LATENT", "IMAGE", "AUDIO"})
_NO_MODEL_INSIDE = _RESULTS | {"SIGMAS", "CONDITIONING", "CLIP", "VAE", "INT", "FLOAT", "STRING"}


class LostModels:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: By each Compile Model node: the model inside its patcher, and its workflow.
        self._nodes: dict[str, tuple[weakref.ref[Any], str | None]] = {}
        self._settled: deque[str | None] = deque(maxlen=64)  # jobs

    def note_return(self, job: Job, node: str, patcher: Any) -> None:
        self._nodes[node] = weakref.ref(patcher.model), job.workflow

    def note_sampling(self, job: Job) -> None:
        self._settled.append(job.id)

    def look_at_last_job(self) -> None:
        if self._nodes:
            with self._lock:
                self._look()

    def _look(self) -> None:
        import comfy.model_management

        with job_queue().mutex:
            job_id, record = next(reversed(job_queue().history.items()), (None, None))
        if record is None or job_id in self._settled or not record["status"]["completed"]:
            return
        self._settled.append(job_id)
        _, _, graph, _, outputs, *_ = record["prompt"]
        cached = dict(record["status"]["messages"]).get("execution_cached", {}).get("nodes", ())
        executed = _upstream(graph, outputs) - set(cached)
        used = comfy.model_management.loaded_models(only_currently_used=True)
        for node, (model, workflow) in self._nodes.copy().items():
            is_ours = "Compile" in graph.get(node, {}).get("class_type", "")
            patcher = next((it for it in used if it is not None and it.model is model()), None)
            if is_ours and patcher and not executed.isdisjoint(_samplers(graph, node)):
                _tell(Job(job_id, workflow=workflow), node, patcher)


def _tell(job: Job, node: str, patcher: Any) -> None:
    from ..host import family_name
    from ..host.families import family_of

    model, name = patcher.model.diffusion_model, type(patcher.model).__name__
    report = services.engine.state_of(
        model, name, family_of(model).name, patcher.load_device
    ).report
    report.title = family_name(patcher)
    services.engine.status.note_skipped(report, REASON)
    services.listener.show_model(job, node, report)


def _links(spec: Mapping[str, Any]) -> list[list[Any]]:
    values = spec["inputs"].values()
    return [it for it in values if type(it) is list and len(it) == 2 and type(it[0]) is str]


def _upstream(graph: Mapping[str, Any], outputs: list[str]) -> set[str]:
    found, waiting = set(), list(outputs)
    while waiting:
        if (node := waiting.pop()) in graph and node not in found:
            found.add(node)
            waiting += [source for source, _ in _links(graph[node])]
    return found


def _samplers(graph: Mapping[str, Any], start: str) -> Iterator[str]:
    """The nodes that the MODEL reaches, perhaps inside something else, and that make a result."""
    seen, waiting = {start}, [start]
    while waiting:
        source = waiting.pop()
        kinds = _returned(graph[source])
        if "MODEL" not in kinds and not _RESULTS.isdisjoint(kinds):
            yield source
            continue
        carrying = [[source, n] for n, kind in enumerate(kinds) if kind not in _NO_MODEL_INSIDE]
        for node, spec in graph.items():
            if node not in seen and any(link in carrying for link in _links(spec)):
                seen.add(node)
                waiting.append(node)


def _returned(spec: Mapping[str, Any]) -> list[str]:
    import nodes  # ComfyUI's

    kind = nodes.NODE_CLASS_MAPPINGS.get(spec["class_type"])
    return [f"{name}" for name in getattr(kind, "RETURN_TYPES", ())]
