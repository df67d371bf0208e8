"""Carries out a change of LoRA when a model loads."""

from typing import Any

from torch import nn

from warmstart.base.errors import summary
from warmstart.base.options import Options

from .families import family_of
from .host import ComfyHost
from .process import engine
from .progress import Progress
from .refill import Refill


def host_for_loading(patcher: Any, sample_args: tuple[Any, ...]) -> ComfyHost:
    host = ComfyHost(patcher, patcher.model.get_dtype_inference(), Progress(None))
    if sample_args:
        batch, *rest = sample_args[0].shape  # the noise, which CFG doubles
        host.memory.step_bytes = patcher.model.memory_required([2 * batch, *rest])
    return host


class Switch:
    """Fills the slots that one sampler run's load leaves empty."""

    def __init__(self, patcher: Any, options: Options, sample_args: Any) -> None:
        self._patcher, self._options, self._sample_args = patcher, options, sample_args

    def __call__(self, stale: dict[str, nn.Module]) -> None:
        if self._options.precision == "fp8":  # its copies are made from streamed weights
            return
        patcher, model = self._patcher, self._patcher.model.diffusion_model
        name = type(patcher.model).__name__
        kept = engine().state_of(model, name, family_of(model).name, patcher.load_device)
        try:
            host = host_for_loading(patcher, self._sample_args)
            refill = Refill(patcher, stale, host, kept.pristine)
            with host.weights.hold() as epoch:
                # If the model does not fit, ComfyUI merges whenever it streams a weight.
                if epoch is not None and refill:
                    refill.plan(keep=self._options.uses("copies"))
                    refill.fill()
                    engine().status.count({"switches": 1})
        except Exception as error:
            kept.release()
            engine().status.say_once(f"ComfyUI merges a LoRA its slower way: {summary(error)}.")
        kept.update_report()
