"""Gives one of diffusers' denoisers to `warmstart.compile`, and says what became of it."""

import torch

import warmstart
from support.comfyui.workflows import error
from support.seeded import denoisers
from warmstart.diffusers import process
from warmstart.torchutil.arguments import Call


def outcome(name):
    (ours, arguments), (plain, _) = denoisers.build(name), denoisers.build(name)
    warmstart.compile(ours, when="before_sampling")
    with torch.no_grad():
        results = [Call(vars_of(model(**arguments()))).tensors for model in (ours, plain)]
    assert results[1] and all(tensor.isfinite().all() for tensor in results[1])
    report = process.engine()._states[ours].report
    return {
        "blocks": report.blocks,
        "compiled_blocks": report.compiled_blocks,
        "uncompiled": report.uncompiled,
        "difference": max(error(*pair) for pair in zip(*results, strict=True)),
    }


def vars_of(result):
    return dict(result) if isinstance(result, dict) else result
