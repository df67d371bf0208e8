"""Hooks an `Approximation` into each sampler run of a clone of a MODEL."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from comfy import patcher_extension
from comfy.patcher_extension import WrappersMP

from warmstart.approximate.run import Approximation

from ..comfyui.services import services

#: The key of our wrappers, and of the run's `Approximation` in the guider's `model_options`.
APPROXIMATION = "warmstart_approximation"


def attach(patcher: Any, level: str, node_id: str | None) -> Any:
    """It takes the place of what an earlier Approximate Model attached."""
    clone = patcher.clone()
    wrappers = clone.model_options["transformer_options"].setdefault("wrappers", {})
    wrappers.setdefault(WrappersMP.OUTER_SAMPLE, {})[APPROXIMATION] = [partial(_sample, level)]
    return clone


def _sample(level: str, executor: Any, *args: Any, **kwargs: Any) -> Any:
    guider, sigmas = executor.class_obj, args[3].tolist()
    if len(sigmas) < 2:
        return executor(*args, **kwargs)
    approximation = Approximation(level, sigmas, (0, 1), services.engine.status)
    guider.model_options[APPROXIMATION] = approximation

    def predict(executor: Any, x: Any, sigma: Any, *args: Any, **kwargs: Any) -> Any:
        approximation.begin_call(float(sigma.max()))
        compute = partial(executor, x, sigma, *args, **kwargs)
        return approximation.denoised(None, x, lambda: [compute()])[0]

    patcher_extension.add_wrapper_with_key(
        WrappersMP.PREDICT_NOISE, APPROXIMATION, predict, guider.model_options, True
    )
    with ExitStack():  # approximate attention is entered here
        return executor(*args, **kwargs)
