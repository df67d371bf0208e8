"""Hooks the engine into a clone of a MODEL. Nothing is bound until a sampler calls the model."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from comfy.patcher_extension import CallbacksMP, WrappersMP, add_wrapper_with_key
from torch import nn

from warmstart import memory
from warmstart.errors import summary
from warmstart.options import Options
from warmstart.override import Override
from warmstart.plan import Plan
from warmstart.runtime import Run

from .conditioning import with_prompts_on_device
from .families import family_of
from .host import ComfyHost
from .process import custody, engine, last_loads
from .progress import Progress
from .reuse import Loading
from .switching import Refill

KEY = "warmstart"


def attach(patcher: Any, options: Options, node_id: str | None) -> Any:
    """For Compile Model. It takes the place of what an earlier node of ours attached."""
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
    if options.uses("prompts") and family_of(model).replayable:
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
            model, host = patcher.model.diffusion_model, _host_for_loading(patcher, args)
            if last.plan is None:
                with suppress(Exception):  # without one, the next load runs in full
                    last.plan = Plan(model, family_of(model), host)
            if not memory.may_keep_between_runs(host):
                engine().release(model)
            custody().enlist(patcher.load_device)


def _host_for_loading(patcher: Any, sample_args: tuple[Any, ...]) -> ComfyHost:
    host = ComfyHost(patcher, patcher.model.get_dtype_inference(), Progress(None))
    if sample_args:
        batch, *rest = sample_args[0].shape  # the noise, which CFG doubles
        host.estimate = patcher.model.memory_required([2 * batch, *rest])
    return host


class Switch:
    """Fills the slots that one sampler run's load leaves empty."""

    def __init__(
        self, patcher: Any, options: Options, sample_args: Any, *, may_defer: bool
    ) -> None:
        self._patcher, self._options, self._sample_args = patcher, options, sample_args
        self._may_defer = may_defer
        #: Left for the first step, whose work then overlaps the uploads.
        self.deferred: Refill | None = None

    def __call__(self, stale: dict[str, nn.Module]) -> None:
        patcher, model = self._patcher, self._patcher.model.diffusion_model
        name = type(patcher.model).__name__
        kept = engine().kept_for(model, name, family_of(model).name, patcher.load_device)
        try:
            host = _host_for_loading(patcher, self._sample_args)
            refill = Refill(patcher, stale, host, kept.pristine)
            with host.hold_weights() as epoch:
                # If the model does not fit, ComfyUI merges whenever it streams a weight.
                if epoch is not None and refill:
                    if refill.plan(keep=self._options.uses("copies")) and self._may_defer:
                        self.deferred = refill
                    else:
                        refill.fill()
                    engine().status.count({"switches": 1})
        except Exception as error:
            kept.release()
            engine().status.say_once(f"ComfyUI merges a LoRA its slower way: {summary(error)}.")
        kept.update_report()


class Sampling:
    """One sampler run. It can call several models: each extra GPU has a copy of its own."""

    def __init__(
        self,
        options: Options,
        progress: Progress,
        loading: Loading,
        switch: Switch,
        steps: int | None,
    ) -> None:
        self._options, self._progress, self._steps = options, progress, steps
        self._loading: Loading | None = loading
        self._switch: Switch | None = switch
        self._runs: dict[nn.Module, tuple[Run, ComfyHost]] = {}

    def apply_model(self, executor: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        base = executor.class_obj
        model = getattr(base, "diffusion_model", None)
        if self._loading is None or not isinstance(model, nn.Module) or not base.current_patcher:
            return executor(x, *args, **kwargs)
        if model not in self._runs:
            host = ComfyHost(base.current_patcher, base.get_dtype_inference(), self._progress)
            run = Run(engine(), model, family_of(model), host, self._options, type(base).__name__)
            host.planned_steps, last = self._steps, self._loading.last
            if (
                self._switch is not None
                and last is not None
                and last.layers.get("diffusion_model") is model
            ):
                host.refill, self._switch = self._switch.deferred, None
            if last is not None and last.plan is not None and last.plan.model is model:
                run.resume(last.plan)
            self._runs[model] = run, host
        run, host = self._runs[model]
        host.estimate = base.memory_required(x.shape)
        if base.current_patcher.get_wrappers(WrappersMP.APPLY_MODEL, "torch.compile"):
            run.skip("TorchCompileModel is applied to it too. Remove that node")
            return executor(x, *args, **kwargs)
        with Override(model, _innermost_forward(model), run.step):
            result = executor(x, *args, **kwargs)
        self._progress.settle(run.report)
        return result

    def close(self) -> list[Plan]:
        runs, self._runs, self._loading, self._switch = self._runs, {}, None, None
        self._progress.close()
        return [plan for run, _ in runs.values() if (plan := run.close()) is not None]


def _innermost_forward(model: nn.Module) -> str:
    """`_forward` runs inside the wrappers of other nodes, unless one has taken over `forward`."""
    forward: Callable[..., Any] = model.forward
    own = getattr(forward, "__func__", None) is type(model).forward
    stock = own and getattr(forward, "__module__", "").startswith("comfy.")
    return "_forward" if stock and hasattr(model, "_forward") else "forward"
