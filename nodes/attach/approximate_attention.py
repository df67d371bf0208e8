"""Gives each model call of an approximated run its attention, with Compile Model or without."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from warmstart.approximate.attention.layout import Layout, Place, token_counts
from warmstart.approximate.attention.run import ApproximateAttention
from warmstart.approximate.run import Approximation
from warmstart.base.options import Options

from ..comfyui.compat import Capability, class_named, unless_changed
from ..comfyui.progress import Progress
from ..comfyui.services import services
from ..host import ComfyHost, attention

_KEY = "warmstart_attention"
_OPTIONS = 4  # the place of `transformer_options` among the arguments that follow the latent
_H3 = class_named("comfy.ldm.minimax.model.MiniMaxH3Model")
_LTX = class_named("comfy.ldm.lightricks.model.LTXBaseModel")


@contextmanager
def approximate_attention(guider: Any, approximation: Approximation) -> Iterator[None]:
    runs: dict[nn.Module, ApproximateAttention | None] = {}  # each extra GPU has a model of its own
    wrappers = guider.model_options["transformer_options"].setdefault("wrappers", {})
    # Outermost, so that Compile Model sees a repeated call as another step.
    ours = {_KEY: [partial(_apply_model, approximation, runs)]}
    wrappers[WrappersMP.APPLY_MODEL] = ours | wrappers.get(WrappersMP.APPLY_MODEL, {})
    try:
        yield
    finally:
        approximation.notes += filter(None, (run.summary() for run in runs.values() if run))
        runs.clear()  # other nodes may keep the run's options


def _apply_model(
    approximation: Approximation, runs: dict[nn.Module, ApproximateAttention | None],
    executor: Any, x: Tensor, *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    def prepare() -> Callable[[], Any] | None:
        base, options = executor.class_obj, args[_OPTIONS]
        if (model := base.diffusion_model) not in runs:
            runs[model] = _begin(approximation.level, base)
        run, layout = runs[model], layout_of(model, x, kwargs)
        override = attention.Approximating(options.get(attention.OVERRIDE))
        # Where the user has picked a kernel, only sparse attention is worth splitting blocks for.
        if run is None or not run.applies_to(layout, only_sparse=not override.is_implied):
            return None
        given = (*args[:_OPTIONS], options | {attention.OVERRIDE: override}, *args[_OPTIONS + 1 :])
        call = partial(executor, x, *given, **kwargs)
        return partial(run.call, approximation.progress, layout, call)

    call = unless_changed(Capability.APPROXIMATING, prepare, None)
    return executor(x, *args, **kwargs) if call is None else call()


def _begin(level: str, base: Any) -> ApproximateAttention | None:
    if attention.is_chosen_by_file(model := base.diffusion_model):  # an override would outrank it
        return None
    host = ComfyHost(base.current_patcher, base.get_dtype_inference(), Progress(None))
    return ApproximateAttention(level, services.engine, model, host, Options.resolve())


def layout_of(model: nn.Module, x: Tensor, conditions: dict[str, Any]) -> Layout:
    shape = (conditions.get("latent_shapes") or [x.shape])[0]  # with sound, the video comes first
    if isinstance(model, _LTX):  # its guides are the last frames of its latent
        guides, (count,) = conditions.get("keyframe_idxs"), token_counts(shape[2:], 1)
        return Layout((count - (0 if guides is None else guides.shape[2]),), Place.FIRST)
    counts = token_counts(shape[2:], getattr(model, "patch_size", getattr(model, "patch", None)))
    return Layout(counts, Place.LAST if isinstance(model, _H3) else Place.UNKNOWN)
