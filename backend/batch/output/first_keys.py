"""Works out what the jobs in a results file of format 1 ran, so that they need not run again.

Their keys are digests of a whole workflow as release 0.1.0 converted it, and of a job's values.
"""

import json
import logging
import random
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...base.checksum import digest
from ..graph.files import WorkflowFile
from ..graph.workflow import Workflow
from ..jobs import Job
from ..keys import Runs
from ..used_files import UsedFiles

Record = dict[str, Any]


def matches(
    records: Sequence[Record], jobs: Sequence[Job], workflow: Workflow, files: UsedFiles
) -> Iterator[tuple[Job, Record]]:
    """A job that would now run something else, because that release misread it, has no match."""
    waiting: dict[int, list[Job]] = defaultdict(list)
    for job in jobs:
        waiting[job.run].append(job)
    proven: dict[int, dict[str, deque[Record]]] = defaultdict(lambda: defaultdict(deque))
    for run, record in _runs(records, workflow, files, waiting):
        proven[run][record["name"]].append(record)
    for run, by_label in proven.items():
        others = []
        for job in waiting[run]:
            if by_label.get(job.label):
                yield job, by_label[job.label].popleft()
            elif not job.is_named:  # pictures did not name their results
                others.append(job)
        yield from zip(others, (it for rest in by_label.values() for it in rest), strict=False)


def _runs(
    records: Sequence[Record], workflow: Workflow, files: UsedFiles, jobs: Mapping[int, list[Job]]
) -> Iterator[tuple[int, Record]]:
    nodes = _nodes_then(workflow)
    essence = {node: (spec["class_type"], spec["inputs"]) for node, spec in nodes.items()}
    whole = digest(json.dumps(essence, sort_keys=True))
    try:
        then = Workflow(WorkflowFile(nodes), workflow.types)
    except ValueError:
        return
    targets = {target.id: target for target in then.inputs.all}
    # The workflow's own wildcards were picked once for all jobs. Any pick will do.
    unpicked = {targets[it.id]: it.saved for it in workflow.with_wildcards if it.id in targets}
    runs, keys = Runs(then, files), dict[str, set[str]]()
    for record in records:
        with suppress(LookupError, TypeError, AttributeError):  # it is of another workflow
            given = {targets[name]: value for name, value in record["inputs"].items()}
            changed = sorted((t.id, value) for t, value in given.items() if value != t.saved)
            run, job = runs.of(unpicked | given), json.dumps([whole, changed, record["name"], None])
            if job not in keys:
                keys[job] = {digest(f"{job} {n}")[:16] for n, _ in enumerate(jobs.get(run, ()), 1)}
            if record["key"] in keys[job]:
                yield run, record


def _nodes_then(workflow: Workflow) -> dict[str, Any]:
    """That release had comfy-cli convert the UI's format, so whoever used it has comfy-cli."""
    if workflow.file.prompt is not None:
        return workflow.file.prompt
    state = random.getstate()
    random.seed(0)
    logging.disable(logging.WARNING)
    try:
        from comfy_cli.workflow_to_api import convert_ui_to_api

        return dict(convert_ui_to_api(json.loads(json.dumps(workflow.file.layout)), workflow.types))
    except Exception:
        return workflow.nodes
    finally:
        logging.disable(logging.NOTSET)
        random.setstate(state)
