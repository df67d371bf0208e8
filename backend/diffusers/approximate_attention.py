"""Gives each model call of an approximated pipeline its attention."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..approximate.attention.layout import Layout, token_counts
from ..approximate.attention.run import ApproximateAttention
from ..base.options import Options
from .host import DiffusersHost
from .process import engine


class PipelineAttention:
    """For one call of a pipeline."""

    def __init__(self, level: str) -> None:
        self._level = level
        self._runs: dict[nn.Module, ApproximateAttention] = {}
        #: Of the scheduler's latent, once it is known. A model's input may have references too.
        self.latent_shape: Sequence[int] | None = None

    def call(
        self, model: nn.Module, progress: float, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        x = args[0] if args else kwargs.get("hidden_states", kwargs.get("sample"))
        x = x[0] if isinstance(x, list) and x else x  # one for each picture, as Z-Image takes them
        call = partial(forward, *args, **kwargs)
        if not isinstance(x, Tensor):
            return call()
        if model not in self._runs:
            host, options = DiffusersHost(x.device), Options.resolve()
            self._runs[model] = ApproximateAttention(self._level, engine(), model, host, options)
        return self._runs[model].call(
            progress, layout_of(model, self.latent_shape or x.shape), call
        )

    def notes(self) -> list[str]:
        """On the calls since it was last asked."""
        runs, self._runs, self.latent_shape = self._runs, {}, None
        return [note for run in runs.values() if (note := run.summary())]


def layout_of(model: nn.Module, shape: Sequence[int]) -> Layout:
    config = getattr(model, "config", {})
    if len(shape) == 3:  # tokens already, unless it is sound with its channels first
        return Layout((shape[1],))
    sizes, patch = list(shape[2:]), config.get("patch_size")
    if len(shape) == 5 and shape[1] != config.get("out_channels") == shape[2]:
        sizes[0] = shape[1]  # CogVideoX has its frames first
    if type(patch) is int and (frames := config.get("patch_size_t")):
        patch = frames, patch, patch
    return Layout(token_counts(sizes, patch))
