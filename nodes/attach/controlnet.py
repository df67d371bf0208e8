"""Hooks the engine into a copy of a CONTROL_NET.

Nodes that apply a ControlNet copy it into another, and keep only its model and perhaps its patcher.
So the model becomes a proxy, and the callbacks of whichever patcher loads it end the proxy's runs.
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
from ..comfyui.sizes import latent_size
from ..host import ComfyHost
from ..host.families import family_of
from .kept_memory import kept_memory

KEY = "warmstart"
_BYTES_A_LATENT_PIXEL = 32 * 1024  # about what ComfyUI reckons for the models that they steer


def attach(net: Any, options: Options, node_id: str | None) -> Any:
    model, patcher = (
        getattr(net, name, None) for name in ("control_model", "control_model_wrapped")
    )
    model = _unwrapped(model)  # a second node takes the place of the first
    if not isinstance(model, nn.Module) or patcher is None:
        # A T2I-Adapter runs once a job, and a Control-LoRA builds its model anew for each.
        message = f"a {type(net).__name__} runs uncompiled: it has no ControlNet model of its own."
        services.engine.status.say_once(message)
        Progress(node_id).show(message)
        return net
    clone = patcher.clone()
    run = ControlRun(model, clone, options, node_id, getattr(net, "latent_format", None))
    result = copy.copy(net)
    result.control_model, result.control_model_wrapped = CompiledControlModel(run), clone
    return result


def _unwrapped(model: Any) -> Any:
    return model.warmstart_run.model if isinstance(model, CompiledControlModel) else model


class ControlRun:
    """Starts at the first call of a sampler run."""

    def __init__(
        self, model: nn.Module, patcher: Any, options: Options, node_id: str | None,
        latent_format: Any = None,
    ) -> None:  # fmt: skip
        self.model, self._patcher, self._latent_format = model, weakref.ref(patcher), latent_format
        self._options, self._node_id, self._device = options, node_id, patcher.load_device
        for event in (CallbacksMP.ON_CLEANUP, CallbacksMP.ON_DETACH):
            patcher.remove_callbacks_with_key(event, KEY)
        self._listen_to(patcher)
        self._open: tuple[Run, ComfyHost, Progress] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "ControlRun":
        """The model's copy gets a run of its own, which will find its patcher."""
        other = copy.copy(self)
        other.model, other._open = copy.deepcopy(self.model, memo), None
        return other

    def _listen_to(self, patcher: Any) -> None:
        if self.close not in patcher.get_callbacks(CallbacksMP.ON_CLEANUP, KEY):
            patcher.add_callback_with_key(CallbacksMP.ON_CLEANUP, KEY, self.close)
            # A failed or cancelled job has no clean-up.
            patcher.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, self.on_detach)

    def call(self, args: Any, kwargs: Any) -> Any:
        self._open = self._open or unless_changed(Capability.CONTROLNET, self._begin, None)
        if self._open is None:
            return self.model(*args, **kwargs)
        run, host, progress = self._open
        x = kwargs.get("x", args[0] if args else None)
        if isinstance(x, Tensor):
            host.compute_dtype = x.dtype
            host.memory.step_bytes = x[:, 0].numel() * _BYTES_A_LATENT_PIXEL
        shape = x.shape if isinstance(x, Tensor) else ()
        # Its batch also has the negative prompts, so it does not tell the number of pictures.
        what = f"Guiding {latent_size((1, *shape[1:]), self._latent_format)}".strip()
        way = nullcontext() if progress.measuring else Override(self.model, "forward", run.step)
        try:
            with progress.timed(run.report, what, shape), way:
                result = self.model(*args, **kwargs)
        except BaseException:
            self.close()
            raise
        progress.settle(run.report)
        return result

    def _begin(self) -> tuple[Run, ComfyHost, Progress] | None:
        if (patcher := self._loaded_patcher()) is None:
            self._note_uncompiled("another node loads it in a way of its own")
            return None
        self._patcher = weakref.ref(patcher)
        self._listen_to(patcher)
        progress = Progress(self._node_id)
        host = ComfyHost(patcher, None, progress)
        name = type(self.model).__name__
        run = Run(services.engine, self.model, family_of(self.model), host, self._options, name)
        progress.follow(run.report, patcher, "ControlNet")
        return run, host, progress

    def _loaded_patcher(self) -> Any:
        """Ours, or one that a pack made: a clone of it, or a new one around the proxy."""
        loaded = [it for it in comfy.model_management.loaded_models() if it is not None]
        found = [it for it in loaded if _unwrapped(it.model) is self.model]
        return next((it for it in found if it is self._patcher()), found[0] if found else None)

    def _note_uncompiled(self, reason: str) -> None:
        name, family = type(self.model).__name__, family_of(self.model).name
        report = services.engine.state_of(self.model, name, family, self._device).report
        services.engine.status.note_skipped(report, reason)
        progress = Progress(self._node_id)
        progress.follow(report, None, "ControlNet")
        progress.settle(report)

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

    def __copy__(self) -> "CompiledControlModel":
        return CompiledControlModel(self.warmstart_run)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledControlModel":
        """As for another GPU. Whoever copies it makes a patcher for it."""
        return CompiledControlModel(copy.deepcopy(self.warmstart_run, memo))
