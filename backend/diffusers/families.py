"""Picks a model's path. Diffusers is imported only for a model that is from there."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..model.families import Family
from ..torchutil.arguments import Arguments
from .host import is_from_diffusers


def family_of(model: nn.Module) -> Family:
    if is_from_diffusers(model):
        from . import unets

        if type(model) in unets.OUTPUTS:  # the exact type: a subclass can do anything in its step
            return unets.FAMILY
    return Family()


def replayable_call(
    model: nn.Module, step: Callable[..., Any], forward: Callable[..., Any], arguments: Arguments
) -> Any:
    """`step(forward, args, kwargs)`, in a form that a CUDA graph can stand in for."""
    if not family_of(model).replayable:
        return step(forward, *arguments)
    from . import unets

    return unets.call(model, step, forward, arguments)
