"""Says in the status how a VAE ran."""

import logging

import torch
from torch import nn

from ..base.status import IN_BACKGROUND, ModelReport, Replay, State
from ..runtime.engine import Engine

BEING_CHECKED = "its kernels are being checked, a little in each job"


def report_for(
    engine: Engine, model: nn.Module, name: str, family: str, device: torch.device
) -> ModelReport:
    report = engine.state_of(model, name, family, device).report
    report.kind = "vae"
    report.note_replay(Replay.OFF, "a VAE has no steps")
    return report


def note_fast(report: ModelReport, stages: int, strips: int) -> None:
    report.state, report.uncompiled = State.COMPILED, {}
    report.blocks = report.compiled_blocks = stages
    report.detail = f"it is large, and ran in {strips} strips" if strips else ""


def note_eager(engine: Engine, report: ModelReport, reason: str) -> None:
    report.state, report.compiled_blocks, report.detail = State.UNCOMPILED, 0, reason
    report.uncompiled = {reason: report.blocks}
    level = logging.INFO if reason in (IN_BACKGROUND, BEING_CHECKED) else logging.WARNING
    engine.status.say_once(f"the VAE ({report.name}) runs as it is: {reason}.", level)
