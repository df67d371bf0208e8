"""Hooks the engine into a clone of a MODEL. Nothing is bound until a sampler calls the model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from comfy.patcher_extension import CallbacksMP, WrappersMP, add_wrapper_with_key

from warmstart import fp8, memory
from warmstart.options import Options
from warmstart.plan import Plan

from .conditioning import with_prompts_on_device
from .families import family_of
from .process import custody, engine, last_loads
from .progress import Progress
from .reuse import Loading
from .sampling import Sampling
from .switching import Switch, host_for_loading

KEY = "warmstart"


def attach(patcher: Any, options: Options, node_id: str | None) -> Any:
    """For Compile Model. It takes the place of what an earlier node of ours attached."""
    if options.precision == "fp8" and (lack := fp8.missing(patcher.load_device)):
        engine().status.say_once(f"the precision is the default, not fp8: {lack}.")
        options = replace(options, precision="default")
    clone = patcher.clone()
    _wrap(clone, partial(_sample_compiled, options, node_id))
    return clone


def attach_switching(clone: Any, options: Options) -> None:
    """For Switch LoRA, whose switches are also quick without Compile Model."""
    if not clone.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY):
        _wrap(clone, partial(_sample_uncompiled, options))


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
    guider = executor.class_obj
    patcher = guider.model_patcher
    switch = Switch(patcher, options, args, may_defer=True)
    loading = Loading(patcher, last_loads(), options, switch)
    sigmas = args[3] if len(args) > 3 else kwargs.get("sigmas", ())
    sampling = Sampling(
        options, Progress(node_id), loading, switch, max(len(sigmas) - 1, 0) or None
    )
    model = getattr(patcher.model, "diffusion_model", None)
    # The guider works on its own copy of the options for this run. Added now, ours is innermost.
    add = partial(add_wrapper_with_key, transformer_options=guider.model_options)
    add(WrappersMP.APPLY_MODEL, KEY, sampling.apply_model, is_model_options=True)
    if options.uses("prompts"):
        add(WrappersMP.SAMPLER_SAMPLE, KEY, with_prompts_on_device, is_model_options=True)
    try:
        with loading.active():
            return executor(*args, **kwargs)
    finally:
        plans = sampling.close()
        if (last := loading.last) is not None:
            last.plan = next((plan for plan in plans if plan.model is model), None)
        custody().enlist(patcher.load_device)


def _sample_uncompiled(options: Options, executor: Any, *args: Any, **kwargs: Any) -> Any:
    patcher = executor.class_obj.model_patcher
    loading = Loading(
        patcher, last_loads(), options, Switch(patcher, options, args, may_defer=False)
    )
    try:
        with loading.active():
            return executor(*args, **kwargs)
    finally:
        if (last := loading.last) is not None:
            model, host = patcher.model.diffusion_model, host_for_loading(patcher, args)
            if last.plan is None:
                with suppress(Exception):  # without one, the next load runs in full
                    last.plan = Plan(model, family_of(model), host)
            if not memory.may_keep_between_runs(host):
                engine().release(model)
            custody().enlist(patcher.load_device)
