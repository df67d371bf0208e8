"""Gives a run the kernels that rewritten convolution blocks need, if they are ready."""

import torch
from torch import nn

from ..base.errors import NoCode, Unsupported
from ..base.status import IN_BACKGROUND
from ..host import Host
from ..ops.channels_last import ChannelsLast
from ..regions.request import RunScope
from .engine import Engine


class Convolutions:
    """It decides once for each dtype, so that a picture's bits do not depend on a build's time."""

    def __init__(self, engine: Engine, model: nn.Module, host: Host, scope: RunScope) -> None:
        self._engine, self._model, self._host, self._scope = engine, model, host, scope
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
        options = self._scope.options
        if not options.uses("kernels"):
            raise Unsupported("WARMSTART_DISABLE turns kernels off")
        if job := self._engine.kernel_builds.pending(self._model, self._host, dtype, options):
            self._scope.progress.note_job(job)
            raise NoCode(IN_BACKGROUND, for_now=True)
        return ChannelsLast(self._engine.kernels.load(self._host.device))
