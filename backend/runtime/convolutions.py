"""Gives a run the kernels that rewritten convolution blocks need, if they are ready."""

from functools import partial

import torch
from torch import nn

from ..base.errors import NoCode, Unsupported
from ..base.status import IN_BACKGROUND
from ..host import Host
from ..kernels import Kernels
from ..ops.channels_last import ChannelsLast
from ..regions.request import RunScope
from .engine import Engine

_ROWS = (2, 1040)  # a norm has one form for small maps, and another for the rest


class Convolutions:
    """It decides once for each dtype, so that a picture's bits do not depend on a build's time."""

    def __init__(self, engine: Engine, model: nn.Module, host: Host, scope: RunScope) -> None:
        self._loader, self._model, self._host = engine.kernels, model, host
        self._options, self._progress = scope.options, scope.progress
        self._orders = engine.kernel_builds.for_run(host, scope.options, scope.progress.note_job)
        self._ready: dict[torch.dtype | None, ChannelsLast] = {}
        self._missing: dict[torch.dtype | None, tuple[str, bool]] = {}

    def get(self) -> ChannelsLast:
        """Raises `NoCode` if the run goes without them."""
        dtype = self._host.compute_dtype
        if dtype not in self._ready and dtype not in self._missing:
            try:
                self._ready[dtype] = self._load(dtype or next(self._model.parameters()).dtype)
            except Unsupported as error:
                self._missing[dtype] = str(error), isinstance(error, NoCode) and error.for_now
        if dtype in self._missing:
            reason, for_now = self._missing[dtype]
            raise NoCode(reason, for_now=for_now)
        return self._ready[dtype]

    def _load(self, dtype: torch.dtype) -> ChannelsLast:
        """A block on references is slower than the host's own, so the usual forms come first."""
        kernels = self._loader.for_run(self._host.device, self._options, self._orders)
        kernels.require(self._model, dtype, partial(_use_each_form, self._model, dtype))
        if self._options.background and self._progress.awaits_first_code:
            # Alone they would serve one step, and their checks would cost the job a second.
            raise NoCode(IN_BACKGROUND, for_now=True)
        return ChannelsLast(kernels.or_references)


def _use_each_form(model: nn.Module, dtype: torch.dtype, kernels: Kernels) -> None:
    empty = partial(torch.empty, dtype=dtype, device="cpu")
    layers = (layer for layer in model.modules() if isinstance(layer, nn.GroupNorm))
    for channels, groups in sorted({(layer.num_channels, layer.num_groups) for layer in layers}):
        vector = empty(channels)
        for x in (empty(1, rows, channels) for rows in _ROWS):
            norm = partial(kernels.group_norm, x, groups, vector, vector, 1e-5)
            norm()
            norm(silu=True)
            norm(silu=True, channel_shift=vector, sample_shift=vector[None])
        kernels.residual_add(x, x, vector)
    square = empty(16, 16)
    kernels.silu_linear(square, square, square[0])
