"""Hooks the engine into a pipeline's models, or into one module, and takes it out again."""

import copy
import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from ..base.options import Options
from ..base.override import StandIn
from ..torchutil import modules
from . import approximate, hooks
from .denoiser import Denoiser
from .host import is_from_diffusers
from .process import pipeline_turn

_DENOISERS = ("unet", "transformer", "transformer_2", "unconditional_transformer", "prior")
_COMPONENTS = (*_DENOISERS, "controlnet", "vae")
_PIPELINE_PACKAGES = frozenset({"diffusers", "transformers", "accelerate", "peft"})
# The models own these, since these can refer back to the models.
_stand_ins: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[StandIn]] = (
    weakref.WeakKeyDictionary()
)
_denoisers: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Denoiser]] = (
    weakref.WeakKeyDictionary()
)


def attach(target: Any, when: str, precision: str, level: str | None) -> None:
    """To the parts that it has now. One that is put in later needs another call."""
    # It waits by default, since a script may end before a background compile does.
    options = Options.resolve(when, default="before_sampling", precision=precision)
    models = list(_models(target))
    approximate.check(target, level)
    detach(target)
    for model in models:
        if _is_autoencoder(model):
            from . import vae  # which imports diffusers

            _stand_ins[model] = weakref.WeakSet(vae.stand_ins(model, options))
        else:
            denoiser = Denoiser(options)
            _denoisers[model] = weakref.ref(denoiser)
            call = StandIn(model, "forward", denoiser.call, hooks.inner_forward(model))
            _stand_ins[model] = weakref.WeakSet([call, StandIn(model, modules.MOVE, denoiser.move)])
    if not isinstance(target, nn.Module):
        plain: Any = type(target)
        target.__class__ = _with_runs(plain, level)


def detach(target: Any) -> None:
    for model in _models(target):
        if (denoiser := _denoiser(model)) is not None:
            denoiser.release(model)
            del _denoisers[model]
        for stand_in in list(_stand_ins.pop(model, ())):
            stand_in.remove(*hooks.links(model))
    if "warmstart_plain" in vars(type(target)):
        target.__class__ = type(target).warmstart_plain


def _models(target: Any) -> Iterator[nn.Module]:
    if isinstance(target, nn.Module):
        nets = getattr(target, "nets", None)  # several ControlNets
        yield from nets if is_from_diffusers(target) and nets is not None else [target]
        return
    found = [
        part for name in _COMPONENTS if isinstance(part := getattr(target, name, 0), nn.Module)
    ]
    if not found or not callable(target):
        raise TypeError(
            f"Warmstart: a {type(target).__name__} is neither a torch module nor a pipeline with "
            f"one of these: {', '.join(_COMPONENTS)}."
        )
    for part in found:
        yield from _models(part)


def _is_autoencoder(model: nn.Module) -> bool:
    return is_from_diffusers(model) and hasattr(model, "decode") and hasattr(model, "decoder")


def _denoiser(model: nn.Module) -> Denoiser | None:
    return _denoisers[model]() if model in _denoisers else None


def _with_own_scheduler(pipeline: Any) -> Any:
    """The same models, for a call that begins while another is paused in the middle of its run."""
    likeness = copy.copy(pipeline)
    if "scheduler" in vars(pipeline):
        vars(likeness)["scheduler"] = copy.deepcopy(pipeline.scheduler)
    return likeness


@functools.cache
def _with_runs(plain: Any, level: str | None) -> type:
    """A class of the same name, whose calls tell the engine where a run begins and ends.

    With a `level`, they are approximated.
    """

    @functools.wraps(plain.__call__)
    def call(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        models, steps = list(_models(pipeline)), kwargs.get("num_inference_steps")
        device = getattr(pipeline, "_execution_device", None) or next(models[0].parameters()).device
        with pipeline_turn(device).taken(_PIPELINE_PACKAGES) as is_ours, ExitStack() as runs:
            for model in models:
                if (denoiser := _denoiser(model)) is not None:
                    runs.enter_context(denoiser.running(pipeline, steps))
            called = pipeline if is_ours else _with_own_scheduler(pipeline)
            if level is not None:
                denoisers = [model for model in models if not _is_autoencoder(model)]
                runs.enter_context(approximate.approximating(called, level, denoisers))
            return plain.__call__(called, *args, **kwargs)

    def reduce(pipeline: Any, protocol: int) -> Any:
        return object.__new__, (plain,), vars(pipeline)  # a copy is plain, as its models are

    members = {"__module__": plain.__module__, "__doc__": plain.__doc__, "warmstart_plain": plain}
    return type(plain.__name__, (plain,), {**members, "__call__": call, "__reduce_ex__": reduce})
