"""Reads a scheduler: how noisy each of its calls is, and what it takes a model's output for."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.errors import Unsupported

_FLOW = "flow_prediction"


class Entry(NamedTuple):
    """One call of `scheduler.step`. The model's input is signal * picture + noise * randn."""

    signal: float
    noise: float
    prediction: str

    @property
    def share_of_noise(self) -> float:
        return self.noise / (self.signal + self.noise)

    @property
    def factors(self) -> tuple[float, float]:
        """Of the model's input and its output, in the denoised picture."""
        if self.prediction == "epsilon":
            return 1 / self.signal, -self.noise / self.signal
        if self.prediction == "sample":
            return 0, 1
        return 1 if self.prediction == _FLOW else self.signal, -self.noise

    def denoised(self, x: Tensor, output: Tensor) -> Tensor:
        of_input, of_output = self.factors
        return of_input * x + of_output * output.float()

    def output(self, x: Tensor, denoised: Tensor) -> Tensor:
        of_input, of_output = self.factors
        return (denoised - of_input * x) / of_output


def timetable(scheduler: Any) -> list[Entry]:
    """An entry for each of its `timesteps`."""
    config, count = scheduler.config, len(scheduler.timesteps)
    name, prediction = type(scheduler).__name__, config.get("prediction_type")
    sigmas = torch.as_tensor(getattr(scheduler, "sigmas", ()), device="cpu").tolist()[:count]
    if name.startswith("FlowMatch") or prediction == _FLOW:
        if len(sigmas) == count and not config.get("invert_sigmas") and min(sigmas) > 0:
            return [Entry(1 - sigma, sigma, _FLOW) for sigma in sigmas]
    elif prediction in ("epsilon", "v_prediction", "sample"):
        # One that calls twice a step keeps the sigmas of its second calls elsewhere.
        if hasattr(scheduler, "alphas_cumprod") and (len(sigmas) < count or scheduler.order > 1):
            kept = scheduler.alphas_cumprod.tolist()
            alphas = [_between(kept, timestep) for timestep in scheduler.timesteps.tolist()]
            return [Entry(math.sqrt(it), math.sqrt(1 - it), prediction) for it in alphas]
        if hasattr(scheduler, "alphas_cumprod"):
            return [Entry(1 / math.hypot(1, s), s / math.hypot(1, s), prediction) for s in sigmas]
    raise Unsupported(f"Warmstart does not know the noise levels of this {name}")


def _between(values: list[float], index: float) -> float:
    below = min(int(index), len(values) - 2)
    return values[below] + (values[below + 1] - values[below]) * (index - below)
