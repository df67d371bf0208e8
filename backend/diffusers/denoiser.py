"""Stands in for the forward of a UNet, a transformer or a ControlNet."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base.options import Options
from ..model.families import Family
from ..runtime.fallback import rules_everything_out
from ..runtime.plan import Plan
from ..runtime.run import Run
from ..threads.turn import BUSY
from ..torchutil import devices, modules
from ..torchutil.arguments import Call
from ..weights import narrowing
from . import formats, hooks
from .host import DiffusersCode, DiffusersHost, is_from_diffusers
from .lora import MergedLoras, without_scale
from .process import engine


@dataclass(eq=False)
class _Caller:
    """A pipeline that is being called, or the `Denoiser` itself for one call of the model."""

    owner: object
    steps: int | None


@dataclass
class _OpenRun:
    run: Run
    host: DiffusersHost
    owner: object
    step: Callable[..., Any]  # the run's, with what the model's family needs around it
    is_stamped: bool = False


class Denoiser:
    """A run lasts while a pipeline is called. Outside of one, each call of the model is a run.

    Any thread may add a caller. All else changes only in the device's turn.
    """

    def __init__(self, options: Options) -> None:
        self._options, self._loras = options, MergedLoras()
        self._callers: list[_Caller] = []
        self._open: _OpenRun | None = None
        self._device: torch.device | None = None  # of the latest step
        self._thread: int | None = None  # likewise
        self._in_step = False
        self._stamp: object = None
        # A plan refers to the model. It goes with its pipeline, so that the model can go too.
        # A model that was called alone owns its plan, and so is freed only by `gc.collect()`.
        self._plans: weakref.WeakKeyDictionary[object, Plan] = weakref.WeakKeyDictionary()

    @contextmanager
    def running(self, owner: object, steps: int | None) -> Iterator[None]:
        self._callers.append(caller := _Caller(owner, steps if isinstance(steps, int) else None))
        try:
            yield
        finally:
            self._callers.remove(caller)
            if not self._callers:
                self._soon(self._close)

    def call(self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = Call((args, kwargs)).tensors
        if not given:
            return forward(*args, **kwargs)
        if hooks.is_learning_order(model):
            engine().status.count({"eager_calls": 1})
            return forward(*args, **kwargs)
        device = given[0].device
        with engine().turn(device).taken(DiffusersCode.packages) as is_ours:
            if is_ours:
                with self.running(self, None):
                    opened = self._open or self._begin(model, device)
                    if self._in_step or rules_everything_out(device):
                        return opened.run.step(forward, args, kwargs)  # which only calls it
                    opened.host.note_input(given[0])
                    return self._step(opened, model, forward, args, kwargs)
        engine().status.say_once(f"a call of {type(model).__name__} runs uncompiled: {BUSY}.")
        engine().status.count({"eager_calls": 1})
        return forward(*args, **kwargs)

    def move(self, model: nn.Module, move: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For `to`, `cpu` and their like. It waits for a step, whose graph reads the weights."""
        with engine().turn(self._device or torch.device("cpu")).taken(DiffusersCode.packages):
            before = [(weight.device, weight.dtype) for weight in model.parameters()]
            try:
                return move(*args, **kwargs)
            finally:
                if before != [(weight.device, weight.dtype) for weight in model.parameters()]:
                    self.release(model)

    def release(self, model: nn.Module) -> None:
        self._soon(partial(self._release, model))

    def _step(
        self,
        opened: _OpenRun,
        model: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        if self._thread not in (None, threading.get_ident()):
            devices.synchronize(opened.host.device)  # the last step may be on another stream
        self._thread, self._in_step = threading.get_ident(), True
        try:
            loras, (scale, unscaled) = self._loras, without_scale(model, kwargs)
            if loras.update(model, scale, opened.host):
                self._plans.clear()
                opened.run.resume(None)
            if not opened.is_stamped:
                self._compare_stamp(model, opened.host.device)
                opened.is_stamped = True
            if loras.problem is None:
                forward, kwargs = loras.with_scale(forward), unscaled
            return opened.step(forward, args, kwargs)
        finally:
            self._in_step = False

    def _compare_stamp(self, model: nn.Module, device: torch.device) -> None:
        """Notices writes that torch keeps no record of, such as those of a CUDA graph."""
        sources = [*self._loras.sources(), *(w for w in model.parameters() if w.ndim == 4)]
        stamp = modules.contents_stamp([w for w in sources if _can_be_copied(w, device)])
        if stamp != self._stamp:
            self._stamp = stamp
            self._loras.invalidate()

    def _begin(self, model: nn.Module, device: torch.device) -> _OpenRun:
        caller, name = self._callers[0], type(model).__name__
        host = DiffusersHost(device, self._loras, offloaded=hooks.is_offloaded(model))
        host.family, host.jobs.planned_steps = name, caller.steps
        family, call_step = _path_of(model)
        run = Run(engine(), model, family, host, self._options_for(model, device), name)
        run.resume(self._plans.get(caller.owner))
        self._open = _OpenRun(run, host, caller.owner, partial(call_step, run.step))
        self._device = device
        return self._open

    def _options_for(self, model: nn.Module, device: torch.device) -> Options:
        """The device is known only now, and the model may have been quantised since `compile`."""
        options = self._options
        if not options.narrows:
            return options
        if any(map(formats.is_quantised, model.modules())):
            lack: str | None = "the model is quantised already"
        elif (lack := narrowing.missing(device, options.precision)) is None:
            return options
        engine().status.say_once(f"the precision is the default, not {options.precision}: {lack}.")
        return replace(options, precision="default")

    def _soon(self, work: Callable[[], None]) -> None:
        if self._device is not None:  # or else nothing was ever kept
            engine().turn(self._device).soon(work)

    def _close(self) -> None:
        opened, self._open = self._open, None
        if opened is None:
            return
        if (plan := opened.run.close()) is not None:
            self._plans[opened.owner] = plan
        if not opened.host.memory.may_keep_between_runs():
            self._loras.drop_copies()

    def _release(self, model: nn.Module) -> None:
        self._close()
        self._plans.clear()
        self._loras.release()
        engine().release(model)


def _path_of(model: nn.Module) -> tuple[Family, Callable[..., Any]]:
    """Its family, and how to call a step. Diffusers is imported only for a model from there."""
    if is_from_diffusers(model):
        from . import unet

        if type(model) in unet.OUTPUTS:  # the exact type: a subclass can do anything in its step
            return unet.FAMILY, partial(unet.replayable_step, type(model))
    return Family(), lambda step, *call: step(*call)


def _can_be_copied(weight: Tensor, device: torch.device) -> bool:
    """Offloaded and quantised weights are left to their layers."""
    usual = weight.is_floating_point() and weight.dtype.itemsize > 1 and weight.numel() > 0
    return usual and type(weight) in (Tensor, nn.Parameter) and weight.device == device
