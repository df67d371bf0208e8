"""Hooks the engine into a clone of a MODEL. Nothing is bound until a sampler calls the model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from comfy import patcher_extension
from comfy.patcher_extension import CallbacksMP, WrappersMP

from warmstart.base.options import Options
from warmstart.runtime.plan import Plan
from warmstart.weights import narrowing

from . import layers
from .comfyui.compat import Capability, unless_changed
from .conditioning import with_prompts_on_device
from .families import family_of
from .process import engine, enlist, last_loads
from .progress import Progress
from .reuse import LastLoad, Loading
from .sampling import Sampling
from .switching import Switch, host_for_loading

KEY = "warmstart"


def attach(patcher: Any, options: Options, node_id: str | None) -> Any:
    """For Compile Model. It takes the place of what an earlier node of ours attached."""
    if options.precision == "fp8" and (lack := _lack_for_fp8(patcher)):
        engine().status.say_once(f"the precision is the default, not fp8: {lack}.")
        options = replace(options, precision="default")
    clone = patcher.clone()
    _wrap(clone, partial(_sample_compiled, options, node_id))
    return clone


def _lack_for_fp8(patcher: Any) -> str | None:
    if any(map(layers.is_packed, patcher.model.modules())):
        return "the model's file is quantised already"
    return narrowing.missing(patcher.load_device)


def attach_switching(patcher: Any, options: Options) -> Any:
    """For Switch LoRA, whose switches are also quick without Compile Model."""
    clone = patcher.clone()
    if not clone.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY):
        _wrap(clone, partial(_sample_uncompiled, options))
    return clone


def _wrap(patcher: Any, sample: Callable[..., Any]) -> None:
    patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    patcher.remove_callbacks_with_key(CallbacksMP.ON_DETACH, KEY)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, sample)
    patcher.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, _on_detach)


def _on_detach(patcher: Any, unloading: bool) -> None:
    model = getattr(patcher.model, "diffusion_model", None)
    if unloading and model is not None:
        last_loads().take(patcher.model)
        engine().release(model)


def _sample_compiled(
    options: Options, node_id: str | None, executor: Any, *args: Any, **kwargs: Any
) -> Any:
    def prepare() -> tuple[Any, Loading, Sampling]:
        guider = executor.class_obj
        patcher = guider.model_patcher
        switch = Switch(patcher, options, args)
        loading = Loading(patcher, last_loads(), options, switch)
        steps = len(args[3] if len(args) > 3 else kwargs.get("sigmas", ())) - 1
        sampling = Sampling(options, Progress(node_id), loading, max(steps, 0) or None)
        # The guider has its own copy of the options for this run. Added now, ours is innermost.
        add = partial(
            patcher_extension.add_wrapper_with_key, transformer_options=guider.model_options
        )
        add(WrappersMP.APPLY_MODEL, KEY, sampling.apply_model, is_model_options=True)
        if options.uses("prompts"):
            add(WrappersMP.SAMPLER_SAMPLE, KEY, with_prompts_on_device, is_model_options=True)
        return patcher, loading, sampling

    if (prepared := unless_changed(Capability.SAMPLING, prepare, None)) is None:
        return executor(*args, **kwargs)
    patcher, loading, sampling = prepared
    model = getattr(patcher.model, "diffusion_model", None)
    try:
        with loading.active():
            return executor(*args, **kwargs)
    finally:
        plans = sampling.close()
        if (last := loading.last) is not None:
            last.plan = next((plan for plan in plans if plan.model is model), None)
        enlist(patcher.load_device)


def _sample_uncompiled(options: Options, executor: Any, *args: Any, **kwargs: Any) -> Any:
    patcher = executor.class_obj.model_patcher
    switch = Switch(patcher, options, args)
    prepare = partial(Loading, patcher, last_loads(), options, switch)
    if (loading := unless_changed(Capability.SWITCHING, prepare, None)) is None:
        return executor(*args, **kwargs)
    try:
        with loading.active():
            return executor(*args, **kwargs)
    finally:
        if (last := loading.last) is not None:
            unless_changed(Capability.SWITCHING, partial(_remember, last, patcher, args), None)
            enlist(patcher.load_device)


def _remember(last: LastLoad, patcher: Any, sample_args: tuple[Any, ...]) -> None:
    model, host = patcher.model.diffusion_model, host_for_loading(patcher, sample_args)
    if last.plan is None:
        with suppress(Exception):  # without one, the next load runs in full
            last.plan = Plan(model, family_of(model), host)
    if not host.memory.may_keep_between_runs():
        engine().release(model)
