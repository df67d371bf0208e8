"""Puts the engine in place of a model's forward, for each call of one sampler run."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from warmstart.base.options import Options
from warmstart.base.override import Override
from warmstart.runtime.plan import Plan
from warmstart.runtime.run import Run

from .comfyui.compat import Capability, unless_changed
from .families import family_of
from .host import ComfyHost
from .process import engine
from .progress import Progress
from .reuse import Loading
from .timing import size_text

_MEASURED_CALLS = 6


class Sampling:
    """One sampler run. It can call several models: each extra GPU has a copy of its own."""

    def __init__(
        self,
        options: Options,
        progress: Progress,
        loading: Loading,
        steps: int | None,
    ) -> None:
        self._options, self._progress, self._steps = options, progress, steps
        self._loading: Loading | None = loading
        self._runs: dict[nn.Module, tuple[Run, ComfyHost]] = {}
        self._measured: Counter[str] = Counter()

    def apply_model(self, executor: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        begin = partial(self._begin_call, executor, x)
        if (begun := unless_changed(Capability.SAMPLING, begin, None)) is None:
            return executor(x, *args, **kwargs)
        run, model, torch_compiled = begun
        what = _describe(x, args, kwargs)
        if torch_compiled:
            run.skip("TorchCompileModel is applied to it too. Remove that node")
            result = executor(x, *args, **kwargs)
        elif self._progress.measuring:
            self._measured[what] += 1
            if self._measured[what] > _MEASURED_CALLS:
                return x  # nothing reads this job's latent, and a long video need not finish
            with self._progress.timed(run.report, what):
                result = executor(x, *args, **kwargs)
        else:
            override = Override(model, _innermost_forward(model), run.step)
            with self._progress.timed(run.report, what), override:
                result = executor(x, *args, **kwargs)
        self._progress.settle(run.report)
        return result

    def _begin_call(self, executor: Any, x: Tensor) -> tuple[Run, nn.Module, bool] | None:
        """Also tells whether TorchCompileModel is applied."""
        base = executor.class_obj
        model, patcher = getattr(base, "diffusion_model", None), base.current_patcher
        if self._loading is None or not isinstance(model, nn.Module) or not patcher:
            return None
        if model not in self._runs:
            host = ComfyHost(patcher, base.get_dtype_inference(), self._progress)
            run = Run(engine(), model, family_of(model), host, self._options, type(base).__name__)
            host.jobs.planned_steps, last = self._steps, self._loading.last
            if last is not None and last.plan is not None and last.plan.model is model:
                run.resume(last.plan)
            self._runs[model] = run, host
            self._progress.follow(run.report, patcher, host.family)
        run, host = self._runs[model]
        host.memory.step_bytes = float(base.memory_required(x.shape))
        return run, model, bool(patcher.get_wrappers(WrappersMP.APPLY_MODEL, "torch.compile"))

    def close(self) -> list[Plan]:
        runs, self._runs, self._loading = self._runs, {}, None
        self._progress.close()
        return [plan for run, _ in runs.values() if (plan := run.close()) is not None]


def _describe(x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """What a step's time depends on. Only steps that are alike in it are compared."""
    names = ("t", "c_concat", "c_crossattn", "control", "transformer_options")
    given = dict(zip(names, args, strict=False)) | kwargs
    parts = [f"step {size_text(x)}"]
    if isinstance(prompt := given.get("c_crossattn"), Tensor) and prompt.ndim > 1:
        parts.append(f"{prompt.shape[-2]} tokens")
    options = given.get("transformer_options") or {}
    for kind in ("patches", "patches_replace"):
        parts += map(str, options.get(kind) or ())
    return ", ".join(parts)


def _innermost_forward(model: nn.Module) -> str:
    """`_forward` runs inside the wrappers of other nodes, unless one has taken over `forward`."""
    forward: Callable[..., Any] = model.forward
    own = getattr(forward, "__func__", None) is type(model).forward
    stock = own and getattr(forward, "__module__", "").startswith("comfy.")
    return "_forward" if stock and hasattr(model, "_forward") else "forward"
