"""Hooks an `Approximation` into each sampler run of a clone of a MODEL.

Forecasts stand in for `calc_cond_batch`, which gives the denoised latent of each CFG branch. So a
forecast step runs neither the model nor its ControlNets, guidance and samplers work as ever, and a
computed step is the same call as without this node, with the same code and graphs.
"""

import bisect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import Tensor

from warmstart.approximate.run import Approximation
from warmstart.base.override import Override

from ..comfyui.compat import Capability, unless_changed
from ..comfyui.listener import LineState
from ..comfyui.progress import Progress
from ..comfyui.services import services
from .approximate_attention import approximate_attention
from .other_caches import other_cache

#: The key of our wrappers, and of the run's `Approximation` in the guider's `model_options`.
APPROXIMATION = "warmstart_approximation"
_PLACES = 1000  # in a whole denoising, among which a run's ends are looked up


def attach(patcher: Any, level: str, node_id: str | None) -> Any:
    """It takes the place of what an earlier Approximate Model attached.

    The wrapper goes among the options, which a pack with a patcher class of its own copies too.
    """
    clone = patcher.clone()
    _wrap(clone.model_options, WrappersMP.OUTER_SAMPLE, partial(_sample, level, node_id))
    return clone


def _wrap(model_options: dict[str, Any], kind: str, wrapper: Callable[..., Any]) -> None:
    """Outermost, so that we see whole latents where another node's wrapper cuts them up."""
    wrappers = model_options["transformer_options"].setdefault("wrappers", {})
    others = {key: it for key, it in wrappers.get(kind, {}).items() if key != APPROXIMATION}
    wrappers[kind] = {APPROXIMATION: [wrapper], **others}


def _sample(level: str, node_id: str | None, executor: Any, *args: Any, **kwargs: Any) -> Any:
    progress = Progress(node_id)
    begin = partial(_begin, level, progress, executor, args, kwargs)
    if progress.measuring or not (run := unless_changed(Capability.APPROXIMATING, begin, None)):
        return executor(*args, **kwargs)
    guider, approximation = executor.class_obj, run.approximation
    with approximate_attention(guider, approximation), ExitStack() as stack:
        if hasattr(windows := guider.model_options.get("context_handler"), "execute"):
            stack.enter_context(Override(windows, "execute", run.over_windows))
        stack.callback(approximation.forget)
        result = executor(*args, **kwargs)
    progress.note_forecasts(approximation.skipped, approximation.calls)
    state = LineState.READY if approximation.skipped else LineState.PARTIAL
    progress.show(approximation.report(), state)
    return result


def _begin(
    level: str, progress: Progress, executor: Any, args: Any, kwargs: Any
) -> "_Forecasts | None":
    guider, status = executor.class_obj, services.engine.status
    if other := other_cache(guider.model_patcher, guider.model_options):
        reason = f"another node applies {other}, and their errors would add up. Remove one of them"
        status.say_once(f"Approximate Model is off: {reason}.")
        progress.show(f"Off: {reason}")
        return None
    given = dict(zip(("noise", "latent", "sampler", "sigmas"), args, strict=False)) | kwargs
    if len(sigmas := given["sigmas"].tolist()) < 2:
        return None
    sampling = guider.model_patcher.get_model_object("model_sampling")
    noise_of = partial(_noise, float(sampling.sigma_max) <= 1)
    span = _place(sampling, sigmas[0]), _place(sampling, sigmas[-1])
    run = _Forecasts(Approximation(level, [*map(noise_of, sigmas)], span, status), noise_of)
    if "adaptive" in getattr(getattr(given["sampler"], "sampler_function", None), "__name__", ""):
        run.approximation.obstacle = "the sampler chooses its steps by the errors that it sees"
    guider.model_options[APPROXIMATION] = run.approximation  # in its own copy, for this run
    _wrap(guider.model_options, WrappersMP.PREDICT_NOISE, run.predict_noise)
    _wrap(guider.model_options, WrappersMP.CALC_COND_BATCH, run.calc_cond_batch)
    return run


def _noise(is_flow: bool, sigma: float) -> float:
    """Its share of the latent."""
    return sigma if is_flow else sigma / (1 + sigma)


def _place(sampling: Any, sigma: float) -> float:
    """The inverse of `percent_to_sigma`."""
    places = range(_PLACES)
    found = bisect.bisect_left(
        places, -sigma, key=lambda place: -float(sampling.percent_to_sigma(place / _PLACES))
    )
    return found / _PLACES


class _Forecasts:
    def __init__(self, approximation: Approximation, noise_of: Callable[[float], float]) -> None:
        self.approximation, self._noise_of = approximation, noise_of
        self._sigma = 0.0
        #: Of the sampler's latent, while it waits for a result and no branch is being computed.
        self._shape: Sequence[int] | None = None

    def predict_noise(self, executor: Any, x: Tensor, sigma: Any, *args: Any, **kwargs: Any) -> Any:
        self._sigma, self._shape = float(sigma.max()), x.shape
        self.approximation.begin_call(self._noise_of(self._sigma))
        try:
            return executor(x, sigma, *args, **kwargs)
        finally:
            self._shape = None

    def calc_cond_batch(
        self, compute: Callable[..., Any], model: Any, conds: Any, x: Tensor, *args: Any
    ) -> Any:
        call, shape = partial(compute, model, conds, x, *args), self._shape
        if x.shape != shape:  # a tile, say, which may lie elsewhere in the next step
            return call()
        self._shape = None
        try:
            branches = [(number, *_in_effect(it, self._sigma)) for number, it in enumerate(conds)]
            return self.approximation.denoised([it if it[1:] else None for it in branches], x, call)
        finally:
            self._shape = shape

    def over_windows(self, execute: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Windows may move from step to step. In the joined latent each frame keeps its history."""
        if kwargs:
            return execute(*args, **kwargs)
        return self.calc_cond_batch(partial(execute, args[0]), *args[1:])


def _in_effect(cond: list[dict[str, Any]] | None, sigma: float) -> Iterator[Hashable]:
    """A prompt or a ControlNet that starts or ends makes a jump, which no forecast may carry on."""
    for number, part in enumerate(cond or ()):
        if part.get("timestep_end", sigma) <= sigma <= part.get("timestep_start", sigma):
            yield part.get("uuid", number)
            control = part.get("control")
            while control is not None:
                start, end = getattr(control, "timestep_range", None) or (sigma, sigma)
                yield bool(end <= sigma <= start)
                control = getattr(control, "previous_controlnet", None)
