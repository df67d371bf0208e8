"""Hooks the engine into a copy of a CONTROL_NET.

Nodes that apply a ControlNet copy it into a plain one, and keep only its model and its patcher. So
the model becomes a proxy, and the patcher's callbacks end the proxy's runs.
"""

import copy
import weakref
from contextlib import nullcontext
from typing import Any

import comfy.model_management
from comfy.patcher_extension import CallbacksMP
from torch import Tensor, nn

from warmstart.base.options import Options
from warmstart.base.override import Override
from warmstart.runtime.run import Run

from ..comfyui.compat import Capability, unless_changed
from ..comfyui.progress import Progress
from ..comfyui.services import services
from ..comfyui.stopwatch import size_text
from ..host import ComfyHost
from ..host.families import family_of
from .kept_memory import kept_memory

KEY = "warmstart"
_BYTES_A_LATENT_PIXEL = 32 * 1024  # about what ComfyUI reckons for the models that they steer


def attach(net: Any, options: Options, node_id: str | None) -> Any:
    model, patcher = (
        getattr(net, name, None) for name in ("control_model", "control_model_wrapped")
    )
    if isinstance(model, CompiledControlModel):  # a second node takes the place of the first
        model = model.warmstart_run.model
    if not isinstance(model, nn.Module) or patcher is None:
        # A T2I-Adapter runs once a job, and a Control-LoRA builds its model anew for each.
        message = f"a {type(net).__name__} runs uncompiled: it has no ControlNet model of its own."
        services.engine.status.say_once(message)
        Progress(node_id).show(message)
        return net
    clone = patcher.clone()
    run = ControlRun(model, clone, options, node_id)
    for event, callback in (
        (CallbacksMP.ON_CLEANUP, run.close),
        (CallbacksMP.ON_DETACH, run.on_detach),  # a failed or cancelled job has no clean-up
    ):
        clone.remove_callbacks_with_key(event, KEY)
        clone.add_callback_with_key(event, KEY, callback)
    result = copy.copy(net)
    result.control_model, result.control_model_wrapped = CompiledControlModel(run), clone
    return result


class ControlRun:
    """Starts at the first call of a sampler run."""

    def __init__(
        self, model: nn.Module, patcher: Any, options: Options, node_id: str | None
    ) -> None:
        self.model, self._patcher = model, weakref.ref(patcher)
        self._options, self._node_id = options, node_id
        self._open: tuple[Run, ComfyHost, Progress] | None = None

    def call(self, args: Any, kwargs: Any) -> Any:
        self._open = self._open or unless_changed(Capability.CONTROLNET, self._begin, None)
        if self._open is None:
            return self.model(*args, **kwargs)
        run, host, progress = self._open
        x = kwargs.get("x", args[0] if args else None)
        if isinstance(x, Tensor):
            host.compute_dtype = x.dtype
            host.memory.step_bytes = x[:, 0].numel() * _BYTES_A_LATENT_PIXEL
        what = f"step {size_text(x)}" if isinstance(x, Tensor) else "step"
        way = nullcontext() if progress.measuring else Override(self.model, "forward", run.step)
        try:
            with progress.timed(run.report, what), way:
                result = self.model(*args, **kwargs)
        except BaseException:
            self.close()
            raise
        progress.settle(run.report)
        return result

    def _begin(self) -> tuple[Run, ComfyHost, Progress] | None:
        patcher = self._patcher()
        if not any(other is patcher for other in comfy.model_management.loaded_models()):
            reason = "another node loads its model in a way of its own"
            services.engine.status.say_once(f"a ControlNet runs uncompiled: {reason}.")
            return None
        progress = Progress(self._node_id)
        host = ComfyHost(patcher, None, progress)
        name = type(self.model).__name__
        run = Run(services.engine, self.model, family_of(self.model), host, self._options, name)
        progress.follow(run.report, patcher, "ControlNet")
        return run, host, progress

    def close(self, *_: object) -> None:
        opened, self._open = self._open, None
        if opened is not None:
            run, host, progress = opened
            progress.close()
            run.close()
            kept_memory.register(host.device)

    def on_detach(self, patcher: Any, unloading: bool) -> None:
        if patcher is self._patcher():
            self.close()
        if unloading:
            services.engine.release(self.model)


class CompiledControlModel:
    """Passes for the ControlNet's model."""

    warmstart_run: ControlRun

    def __init__(self, run: ControlRun) -> None:
        vars(self)["warmstart_run"] = run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.warmstart_run.call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "warmstart_run").model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.warmstart_run.model, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A copy for another GPU gets a patcher of its own, and so runs uncompiled."""
        return copy.deepcopy(self.warmstart_run.model, memo)
