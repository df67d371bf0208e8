"""Works out from a command's files and options which jobs there are, and which are still to do."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

from . import jobs
from .checks import Checks
from .graph import files
from .graph.workflow import Workflow
from .keys import Runs
from .output.results import Results
from .output.views import Batch
from .scheduler import Ready
from .tables import grid
from .tables.columns import Columns, Row
from .tables.job_file import JobFile
from .used_files import UsedFiles

_NAMES_SHOWN = 3


class Plan(NamedTuple):
    workflow: Workflow
    batch: Batch
    to_do: list[jobs.Job]
    files: UsedFiles


class Order:
    """Its files are read at once, so that a bad one is refused before any ComfyUI starts."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._workflow_file = args, files.read(args.workflow)
        self._job_file = JobFile(args.jobs, args.encoding, args.sheet) if args.jobs else None

    def plan(self, ready: Ready, results: Results, say: Callable[[str], None]) -> Plan:
        args = self._args
        workflow = Workflow(self._workflow_file, ready.node_types, same_bits=bool(args.ray))
        used = UsedFiles(ready.worker, results.stamps())
        batch = self._batch(workflow, used, Columns(workflow.inputs, args.carry, say))
        to_do, checks = (
            results.to_do(batch.jobs, workflow, used),
            Checks(workflow, used, thorough=args.dry_run),
        )
        for job in to_do:
            job.problem = job.problem or checks.problem(job)
        if replaced := used.replaced("model") + used.replaced("input"):
            more = f" and {len(replaced) - _NAMES_SHOWN} more" * (len(replaced) > _NAMES_SHOWN)
            say(f"Replaced since the last run: {', '.join(replaced[:_NAMES_SHOWN])}{more}.")
        if used.replaced("model") and not args.dry_run:
            ready.worker.forget_models()
        return Plan(workflow, batch, to_do, used)

    def _batch(self, workflow: Workflow, used: UsedFiles, columns: Columns) -> Batch:
        args = self._args
        rows = self._job_file.rows(columns) if self._job_file else [Row(1, {})]
        axes = [grid.axis(name, given, columns, args.encoding) for name, given in args.each]
        listed = jobs.make(
            workflow, Runs(workflow, used), columns, grid.combined(rows, axes, columns), args.set,
            args.jobs and args.jobs.parent,
        )  # fmt: skip
        return Batch((args.jobs or args.workflow).stem, listed, columns.titles, axes)
