"""Stands in for the forward of a UNet, a transformer or a ControlNet."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import memory
from ..compiler import modules
from ..options import Options
from ..plan import Plan
from ..runtime import Run
from ..signature import Call
from .adapters import MergedAdapters, without_scale
from .families import family_of, replayable_call
from .host import PipelineHost
from .process import engine, turn


@dataclass
class _Open:
    run: Run
    host: PipelineHost
    #: Those weights of which the engine or the merged LoRAs may hold copies, and their stamp.
    copied: list[Tensor]
    stamp: object


class Denoiser:
    """A run is one call of a pipeline. Outside of one, each call of the model is a run."""

    def __init__(self, options: Options) -> None:
        self._options, self._adapters = options, MergedAdapters()
        self._lock = threading.RLock()
        self._owner: object = None
        self._steps: int | None = None
        self._open: _Open | None = None
        # A plan refers to the model. It goes with its pipeline, so that the model can go too.
        self._plans: weakref.WeakKeyDictionary[object, Plan] = weakref.WeakKeyDictionary()

    @contextmanager
    def running(self, owner: object, steps: int | None) -> Iterator[None]:
        with self._lock:
            if self._owner is not None:
                yield
                return
            self._owner, self._steps = owner, steps if isinstance(steps, int) else None
            try:
                yield
            finally:
                self._close()
                self._owner = None

    def call(self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = Call((args, kwargs)).tensors
        if not given:
            return forward(*args, **kwargs)
        with turn(given[0].device), self.running(self, None):
            opened = self._open or self._begin(model, given[0].device)
            opened.host.note_input(given[0])
            stamp = opened.stamp, modules.versions(opened.copied)
            scale, unscaled = without_scale(model, kwargs)
            with self._adapters.merged(model, scale, stamp, opened.host) as (merged, serial):
                opened.host.epoch = serial
                arguments = args, unscaled if merged else kwargs
                return replayable_call(model, opened.run.step, forward, arguments)

    def move(self, model: nn.Module, move: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For `to`, `cpu` and their like."""
        with self._lock:
            before = [(weight.device, weight.dtype) for weight in model.parameters()]
            try:
                return move(*args, **kwargs)
            finally:
                if before != [(weight.device, weight.dtype) for weight in model.parameters()]:
                    self.release(model)

    def release(self, model: nn.Module) -> None:
        with self._lock:
            self._close()
            self._plans.clear()
            self._adapters.release()
            engine().release(model)

    def _begin(self, model: nn.Module, device: torch.device) -> _Open:
        host, name = PipelineHost(device), type(model).__name__
        host.family, host.planned_steps = name, self._steps
        run = Run(engine(), model, family_of(model), host, self._options, name)
        plan = self._plans.get(self._owner)
        if plan is not None:
            run.resume(plan)
        sources = [*self._adapters.sources(model), *(w for w in model.parameters() if w.ndim == 4)]
        copied = [weight for weight in sources if _can_be_copied(weight, device)]
        with torch.no_grad():
            self._open = _Open(run, host, copied, modules.contents_stamp(copied))
        return self._open

    def _close(self) -> None:
        opened, self._open = self._open, None
        if opened is None:
            return
        plan = opened.run.close()
        if self._adapters.bytes and not memory.may_keep_between_runs(opened.host):
            self._adapters.release()
            self._plans.clear()
        elif plan is not None:
            self._plans[self._owner] = plan


def _can_be_copied(weight: Tensor, device: torch.device) -> bool:
    """Offloaded and quantised weights are left to their layers."""
    usual = weight.is_floating_point() and weight.dtype.itemsize > 1 and weight.numel() > 0
    return usual and type(weight) in (Tensor, nn.Parameter) and weight.device == device
