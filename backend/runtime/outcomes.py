"""Writes how a step went into its model's report, and says once why any block ran uncompiled."""

import logging
from collections import Counter
from collections.abc import Sequence

from ..base.status import IN_BACKGROUND, ModelReport, Status
from .blocks import Unit
from .step import Step


def note_skipped(report: ModelReport, status: Status, reason: str) -> None:
    report.state, report.replay = "uncompiled", f"off: {reason}"
    report.compiled_blocks, report.uncompiled = 0, {reason: report.blocks}
    status.count({"eager_calls": 1})
    status.say_once(f"{report.name} runs uncompiled: {reason}.")


def note_blocks(report: ModelReport, status: Status, step: Step, units: Sequence[Unit]) -> None:
    reasons = Counter(reason for reason in step.outcomes.values() if reason is not None)
    report.blocks, report.uncompiled = len(step.outcomes), dict(reasons)
    report.compiled_blocks = report.blocks - reasons.total()
    some = "partly compiled" if report.compiled_blocks else "uncompiled"
    report.state = some if reasons else "compiled"
    report.fp8_layers = _fp8_layers(step, units) if step.options.precision == "fp8" else 0
    report.detail = f"{report.fp8_layers} layers in fp8" if report.fp8_layers else ""
    for reason, count in reasons.items():
        message = f"{count} of {report.blocks} blocks of {report.name} run uncompiled: {reason}."
        status.say_once(message, logging.INFO if reason == IN_BACKGROUND else logging.WARNING)


def _fp8_layers(step: Step, units: Sequence[Unit]) -> int:
    compiled = (unit for unit in units if step.outcomes.get(id(unit.module), "") is None)
    return sum(len(unit.fp8_picks(step.host)) for unit in compiled)
