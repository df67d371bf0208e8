"""Hooks the engine into a clone of a MODEL. Nothing is bound until a sampler calls the model.

`attach` wraps each sampler run in a `Sampling`. During each call of the model, its `apply_model`
puts `Run.step` in place of the innermost forward, so that other nodes' wrappers stay outside.
"""

from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from comfy import patcher_extension
from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch import Tensor, nn

from warmstart.base.errors import Unsupported
from warmstart.base.options import Options
from warmstart.base.override import Override
from warmstart.runtime.plan import Plan
from warmstart.runtime.run import Run
from warmstart.weights import narrowing

from ..comfyui.compat import Capability, unless_changed
from ..comfyui.progress import Progress
from ..comfyui.services import services
from ..comfyui.sizes import latent_size
from ..host import ComfyHost, family_name
from ..host.families import family_of
from ..lora import refill
from ..weights.layers import is_packed
from ..weights.reload import LastLoad, LastLoads, Loading
from .kept_memory import kept_memory
from .prompts import with_prompts_on_device

KEY, _SPARE = "warmstart", "warmstart_spare"


def attach(patcher: Any, options: Options, node_id: str | None) -> Any:
    """For Compile Model. It takes the place of what an earlier node of ours attached."""
    if options.narrows and (lack := _lack_for(options.precision, patcher)):
        services.engine.status.say_once(
            f"the precision is the default, not {options.precision}: {lack}."
        )
        options = replace(options, precision="default")
    if options.on_miss == "compile":
        services.engine.expect(family_name(patcher), patcher.load_device)
    sample = partial(_sample_compiled, options, node_id)
    clone = _wrapped(patcher.clone(), sample)
    _spares(clone)[_SPARE] = [partial(_sample_if_dropped, sample)]
    Progress(node_id).note_return("MODEL", clone)
    return clone


def _spares(patcher: Any) -> dict[str, Any]:
    """A pack with a patcher class of its own copies the fields that it knows. All know this one."""
    wrappers = patcher.model_options["transformer_options"].setdefault("wrappers", {})
    around_sampling: dict[str, Any] = wrappers.setdefault(WrappersMP.OUTER_SAMPLE, {})
    return around_sampling


def _sample_if_dropped(sample: Callable[..., Any], executor: Any, *args: Any, **kwargs: Any) -> Any:
    if not unless_changed(Capability.SAMPLING, partial(_take_over, executor), False):
        return executor(*args, **kwargs)
    return sample(executor, *args, **kwargs)


def _take_over(executor: Any) -> bool:
    """False if the patcher still has our wrapper."""
    patcher = executor.class_obj.model_patcher
    if patcher.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY):
        return False
    patcher.remove_callbacks_with_key(CallbacksMP.ON_DETACH, KEY)
    patcher.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, _on_detach)
    return True


def _sample_compiled(
    options: Options, node_id: str | None, executor: Any, *args: Any, **kwargs: Any
) -> Any:
    Progress(node_id).note_use("MODEL")
    begin = partial(Sampling, options, node_id, executor, args, kwargs)
    if (sampling := unless_changed(Capability.SAMPLING, begin, None)) is None:
        return executor(*args, **kwargs)
    try:
        with sampling.loading.active():
            return executor(*args, **kwargs)
    finally:
        sampling.close()


class Sampling:
    """One sampler run. It can call several models: each extra GPU has a copy of its own."""

    def __init__(
        self, options: Options, node_id: str | None, executor: Any, args: Any, kwargs: Any
    ) -> None:
        guider = executor.class_obj
        self._patcher, self._options = guider.model_patcher, options
        self._progress, self.loading = Progress(node_id), _loading(self._patcher, options, args)
        sigmas = args[3] if len(args) > 3 else kwargs.get("sigmas", ())
        self._steps = len(sigmas) - 1 if len(sigmas) > 1 else None
        self._runs: dict[nn.Module, tuple[Run, ComfyHost]] = {}
        # Video and sound are packed into one row, which no longer tells their sizes.
        shapes = kwargs.get("latent_shapes") or [args[0].shape if args else ()]
        form = getattr(self._patcher.model, "latent_format", None)
        self._what = f"Sampling {latent_size(shapes[0], form)}".strip()
        self._traits = options.precision, bool(self._patcher.patches)
        # The guider has its own copy of the options for this run. Added now, ours is innermost.
        add = partial(
            patcher_extension.add_wrapper_with_key, transformer_options=guider.model_options
        )
        add(WrappersMP.APPLY_MODEL, KEY, self.apply_model, is_model_options=True)
        if options.uses("prompts"):
            add(WrappersMP.SAMPLER_SAMPLE, KEY, with_prompts_on_device, is_model_options=True)

    def apply_model(self, executor: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        begin = partial(self._begin_call, executor, x)
        if (begun := unless_changed(Capability.SAMPLING, begin, None)) is None:
            return executor(x, *args, **kwargs)
        run, model, torch_compiled = begun
        what, alike = self._what, (self._traits, _describe(x, args, kwargs))
        if torch_compiled:
            run.skip("TorchCompileModel is applied to it too. Remove that node")
            result = executor(x, *args, **kwargs)
        elif self._progress.has_enough(what, alike):
            return x  # nothing reads this job's latent, and a long video need not finish
        elif self._progress.measuring:
            with self._progress.timed(run.report, what, alike):
                result = executor(x, *args, **kwargs)
        else:
            in_engine = Override(model, _innermost_forward(model), run.step)
            with self._progress.timed(run.report, what, alike), in_engine, ExitStack() as stack:
                with suppress(Unsupported):  # the step meets it again, and says so
                    stack.enter_context(self._runs[model][1].allocations.model_call())
                result = executor(x, *args, **kwargs)
        self._progress.settle(run.report)
        return result

    def _begin_call(self, executor: Any, x: Tensor) -> tuple[Run, nn.Module, bool] | None:
        """Also tells whether TorchCompileModel is applied."""
        base = executor.class_obj
        model, patcher = getattr(base, "diffusion_model", None), base.current_patcher
        if self._patcher is None or not isinstance(model, nn.Module) or not patcher:
            return None
        if model not in self._runs:
            host = ComfyHost(patcher, base.get_dtype_inference(), self._progress)
            name = type(base).__name__
            run = Run(services.engine, model, family_of(model), host, self._options, name)
            host.jobs.planned_steps, last = self._steps, self.loading.last
            if last is not None and last.plan is not None and last.plan.model is model:
                run.resume(last.plan)
            self._runs[model] = run, host
            self._progress.follow(run.report, patcher, host.family)
        run, host = self._runs[model]
        host.memory.step_bytes = float(base.memory_required(x.shape))
        return run, model, bool(patcher.get_wrappers(WrappersMP.APPLY_MODEL, "torch.compile"))

    def close(self) -> None:
        """Other nodes may keep the run's options, and so this object. It lets go of the model."""
        runs, patcher, last = self._runs, self._patcher, self.loading.last
        self._runs, self._patcher = {}, None
        del self.loading
        self._progress.close()
        plans: dict[object, Plan | None] = {model: run.close() for model, (run, _) in runs.items()}
        if last is not None:
            last.plan = plans.get(getattr(patcher.model, "diffusion_model", None))
        for device in {patcher.load_device, *(host.device for _, host in runs.values())}:
            kept_memory.register(device)


def attach_switching(patcher: Any, options: Options) -> Any:
    """For Switch LoRA, whose switches are also quick without Compile Model."""
    clone = patcher.clone()
    if not (_SPARE in _spares(clone) or clone.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY)):
        _wrapped(clone, partial(_sample_uncompiled, options))
    kept_memory.register(clone.load_device)
    return clone


def _sample_uncompiled(options: Options, executor: Any, *args: Any, **kwargs: Any) -> Any:
    patcher = executor.class_obj.model_patcher
    begin = partial(_loading, patcher, options, args)
    if (loading := unless_changed(Capability.SWITCHING, begin, None)) is None:
        return executor(*args, **kwargs)
    try:
        with loading.active():
            return executor(*args, **kwargs)
    finally:
        if (last := loading.last) is not None:
            unless_changed(Capability.SWITCHING, partial(_remember, last, patcher, args), None)
            kept_memory.register(patcher.load_device)


def _remember(last: LastLoad, patcher: Any, sample_args: tuple[Any, ...]) -> None:
    """No `Run` has left a plan, which the next load needs to see that the model is untouched."""
    model, host = patcher.model.diffusion_model, refill.host_for_loading(patcher, sample_args)
    if last.plan is None:
        with suppress(Exception):  # without one, the next load runs in full
            last.plan = Plan(model, family_of(model), host)
    if not host.memory.may_keep_between_runs():
        services.engine.release(model)


def _loading(patcher: Any, options: Options, sample_args: tuple[Any, ...]) -> Loading:
    switch = partial(refill.switch, patcher, options, sample_args)
    return Loading(patcher, services.ram_cache(LastLoads), options, switch)


def _wrapped(patcher: Any, sample: Callable[..., Any]) -> Any:
    patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    patcher.remove_callbacks_with_key(CallbacksMP.ON_DETACH, KEY)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, sample)
    patcher.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, _on_detach)
    return patcher


def _on_detach(patcher: Any, unloading: bool) -> None:
    model = getattr(patcher.model, "diffusion_model", None)
    if unloading and model is not None:
        services.ram_cache(LastLoads).take(patcher.model)
        services.engine.release(model)


def _lack_for(precision: str, patcher: Any) -> str | None:
    if any(map(is_packed, patcher.model.modules())):
        return "the model's file is quantised already"
    return narrowing.missing(patcher.load_device, precision)


def _describe(x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What a step's time depends on. Only steps that are alike in it are compared."""
    names = ("t", "c_concat", "c_crossattn", "control", "transformer_options")
    given = dict(zip(names, args, strict=False)) | kwargs
    prompt, options = given.get("c_crossattn"), given.get("transformer_options") or {}
    # Roughly, since some text encoders give each prompt a length of its own.
    tokens = prompt.shape[-2] // 256 if isinstance(prompt, Tensor) and prompt.ndim > 1 else None
    patches = [str(it) for kind in ("patches", "patches_replace") for it in options.get(kind) or ()]
    return x.shape, tokens, given.get("control") is None, *patches


def _innermost_forward(model: nn.Module) -> str:
    """`_forward` runs inside the wrappers of other nodes, unless one has taken over `forward`."""
    forward: Callable[..., Any] = model.forward
    own = getattr(forward, "__func__", None) is type(model).forward
    stock = own and getattr(forward, "__module__", "").startswith("comfy.")
    return "_forward" if stock and hasattr(model, "_forward") else "forward"
