"""Asks for the code of one of ComfyUI's blocks, without a model around it."""

import torch
from comfy.model_patcher import ModelPatcher

from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host import ComfyHost
from warmstart.base.options import Options
from warmstart.model.classes import Classes
from warmstart.model.structure import Structure
from warmstart.ops.callouts import Exchange
from warmstart.regions.request import CompileProgress, Request, RunScope
from warmstart.weights import narrowing
from warmstart.weights.inputs import Weights


def request_for(block, kwargs, fusions, *, device="cpu", dtype=torch.float32, in_fp8=False):
    device = torch.device(device)
    host = ComfyHost(ModelPatcher(block, device, device), dtype, Progress(None))
    structure = Structure(block, host, classes := Classes(host))
    picks = narrowing.picks(block, structure.slots, host.layers.is_plain_linear) if in_fp8 else []
    return Request(
        structure, host.code.block_arguments(block, ((), kwargs), Exchange()),
        Weights(narrowing.narrowed(host.weights.in_place(structure.slots), picks, "fp8")),
        host=host, classes=classes, flags=(),
        run=RunScope(Options(), fusions, CompileProgress(), 0),
    )  # fmt: skip
