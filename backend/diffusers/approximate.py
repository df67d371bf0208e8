"""Forecasts the steps of a pipeline's call, for `compile(pipeline, approximate=level)`.

Each model has its own form of input and output, but every scheduler is given a latent and a guided
prediction. So a model that is skipped only repeats its last result, and the forecast takes the
place of what the pipeline makes of that, on its way into the scheduler. Sound has a scheduler of
its own, and so its own history.
"""

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..approximate import levels
from ..approximate.run import Approximation
from ..base.errors import Unsupported
from ..base.override import Override
from ..torchutil import modules
from ..torchutil.arguments import Call
from .approximate_attention import PipelineAttention
from .process import engine
from .timetable import Entry, timetable

_CACHE_HOOKS = re.compile("^FBC|(?<!KV)Cache|Broadcast")  # a cache of keys and values is exact
_calls: ContextVar["_PipelineCall | None"] = ContextVar("warmstart_approximated", default=None)


def check(target: Any, level: str | None) -> None:
    if level is not None:
        levels.checked(level, "approximate")
        if not _is_scheduler(getattr(target, "scheduler", None)):
            raise TypeError(
                f"Warmstart: approximate needs a pipeline with a scheduler, to know the steps. "
                f"This {type(target).__name__} has none."
            )


@contextmanager
def approximating(pipeline: Any, level: str, models: Sequence[nn.Module]) -> Iterator[None]:
    """Around one call of the pipeline."""
    call = None
    if other := next(filter(None, map(_other_cache, models)), None):
        reason = f"the model has {other}, and their errors would add up. Remove one of them"
        engine().status.say_once(f"approximate is off: {reason}.")
    else:
        call = _PipelineCall(pipeline, level)
    with ExitStack() as stack:
        stack.callback(_calls.reset, _calls.set(call))
        if call is not None:
            for model in models:  # not its `forward`, which hooks replace in the middle of a call
                stack.enter_context(Override(model, modules.CALL, partial(call.forward, model)))
            for scheduler in filter(_is_scheduler, vars(pipeline).values()):
                plain: Any = type(scheduler)
                if not hasattr(plain, "warmstart_plain"):
                    stack.callback(setattr, scheduler, "__class__", plain)
                    scheduler.__class__ = _with_forecasts(plain)
        yield
        if call is not None:
            call.end_run()


def _is_scheduler(part: object) -> bool:
    return hasattr(type(part), "step") and hasattr(type(part), "set_timesteps")


def _other_cache(model: nn.Module) -> str | None:
    """Those of diffusers are hooks, on the model or on its blocks. cache-dit marks the model."""
    registries = (vars(module).get("_diffusers_hook") for module in model.modules())
    hooks = (type(it).__name__ for found in registries if found for it in found.hooks.values())
    caches = filter(_CACHE_HOOKS.search, hooks)
    return next(caches, "cache-dit" if getattr(model, "_is_cached", False) else None)


@functools.cache
def _with_forecasts(plain: Any) -> type:
    """A class, and no override, since a pipeline may copy its scheduler for the sound."""
    signature = inspect.signature(plain.step)

    @functools.wraps(plain.step)
    def step(*args: Any, **kwargs: Any) -> Any:
        if (call := _calls.get()) is None:
            return plain.step(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        call.before_step(args[0], bound.arguments)
        return plain.step(*bound.args, **bound.kwargs)

    members = {"__module__": plain.__module__, "warmstart_plain": plain, "step": step}
    return type(plain.__name__, (plain,), members)


class _PipelineCall:
    """It has several runs if it has two experts, or denoises more than once."""

    def __init__(self, pipeline: Any, level: str) -> None:
        self._pipeline, self._level = pipeline, level
        self.approximation: Approximation | None = None
        self._timesteps: Tensor | None = None  # the scheduler's, for which the run was planned
        self._tables: dict[int, list[Entry]] = {}  # by the id of each scheduler
        self._index = self._end = 0  # among the timesteps
        self._stepped: set[int] = set()  # the schedulers that have had this call's result
        self._results: dict[Hashable, Any] = {}  # of the last computed call, by model and form
        self._asked: Counter[Hashable] = Counter()
        self._is_forecast = self._has_given_up = False
        self._attention = PipelineAttention(level)

    def forward(self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._stepped:
            self._begin_call()
        form = id(model), *(tensor.shape for tensor in Call((args, kwargs)).tensors)
        key = form, self._asked[form]  # the CFG branches may look alike
        if not self._asked:
            can_forecast = self.approximation is not None and self.approximation.can_forecast
            self._is_forecast = can_forecast and key in self._results
            if not self._is_forecast:
                self._results = {}
        self._asked[form] += 1
        if self._is_forecast and key in self._results:
            return _mapped(self._results[key], Tensor.clone)
        progress = 0.0 if self.approximation is None else self.approximation.progress
        result = self._attention.call(model, progress, forward, args, kwargs)
        if not self._is_forecast:
            is_control = "ControlNet" in type(model).__name__  # large, and only for the denoiser
            self._results[key] = _mapped(result, _zeros if is_control else Tensor.detach)
        return result

    def before_step(self, scheduler: Any, given: dict[str, Any]) -> None:
        """Changes the arguments of `scheduler.step` in place."""
        is_in_turn = bool(self._asked) and id(scheduler) not in self._stepped
        self._stepped.add(id(scheduler))
        if self._has_given_up:
            return
        output, timestep, x = (given.get(it) for it in ("model_output", "timestep", "sample"))
        try:
            if not (isinstance(output, Tensor) and isinstance(x, Tensor) and timestep is not None):
                raise Unsupported(f"{type(scheduler).__name__} has a step of another form")
            if not is_in_turn:
                raise Unsupported("the pipeline does not call its model and its scheduler in turn")
            if output.shape != x.shape:
                raise Unsupported("the model predicts more than a latent, such as its variance")
            run = self.approximation = self.approximation or self._new_run(scheduler, timestep)
            if id(scheduler) not in self._tables:
                self._tables[id(scheduler)] = timetable(scheduler)
        except Unsupported as error:
            engine().status.say_once(f"no step is skipped: {error}.")
            self.approximation, self._has_given_up = None, True
            return
        if scheduler is self._pipeline.scheduler:
            self._attention.latent_shape = x.shape
        entry, x = self._tables[id(scheduler)][self._index], x.float()
        if hasattr(scheduler, "scale_model_input"):
            x = scheduler.scale_model_input(x, timestep)
        # Where other models are called, or CFG ends, the prediction jumps.
        branch = id(scheduler), frozenset(self._results)
        if not self._is_forecast:
            run.insist()
        (denoised,) = run.denoised([branch], x, lambda: [entry.denoised(x, output)])
        if run.skipped:  # until then the result keeps its bits
            given["model_output"] = entry.output(x, denoised).to(output.dtype)

    def end_run(self) -> None:
        if self.approximation is not None:
            self.approximation.notes += self._attention.notes()
            self.approximation.report()
        self.approximation, self._tables = None, {}

    def _begin_call(self) -> None:
        self._index, self._asked, self._stepped = self._index + 1, Counter(), set()
        scheduler = self._pipeline.scheduler
        if self._index >= self._end or scheduler.timesteps is not self._timesteps:
            self.end_run()
        elif self.approximation is not None:
            self.approximation.begin_call(self._tables[id(scheduler)][self._index].share_of_noise)

    def _new_run(self, scheduler: Any, timestep: Any) -> Approximation:
        """The first step shows where the run begins, which for img2img is not at the start."""
        if scheduler is not self._pipeline.scheduler:
            raise Unsupported("the pipeline steps with other schedulers than its own")
        table, timesteps = timetable(scheduler), scheduler.timesteps.tolist()
        first = torch.as_tensor(timestep, device="cpu").max().item()
        start = min(range(len(table)), key=lambda index: abs(timesteps[index] - first))
        start = _index_of(scheduler, start)
        end = min(len(table), start + (getattr(self._pipeline, "_num_timesteps", 0) or len(table)))
        if ratio := self._pipeline.config.get("boundary_ratio"):  # where the second expert begins
            boundary = ratio * scheduler.config.num_train_timesteps
            end = next((n for n in range(start, end) if timesteps[n] < boundary <= first), end)
        noises = [entry.share_of_noise for entry in table] + [0.0]
        steps = _of_steps(noises[start : end + 1], scheduler)
        span = start / len(table), end / len(table)
        run = Approximation(self._level, steps, span, engine().status)
        run.begin_call(noises[start])
        self._timesteps, self._index, self._end = scheduler.timesteps, start, end
        return run


def _index_of(scheduler: Any, nearest: int) -> int:
    """A timestep can occur twice. Those schedulers where it does keep count themselves."""
    counted = (getattr(scheduler, name, None) for name in ("step_index", "begin_index"))
    return next((index for index in counted if index is not None), nearest)


def _of_steps(noises: list[float], scheduler: Any) -> list[float]:
    """From those of its calls."""
    return [*noises[:-1:2], noises[-1]] if scheduler.order == 2 else noises


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(()).expand_as(like)


def _mapped(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(result, Tensor):
        return change(result)
    if isinstance(result, dict):  # as the outputs of diffusers are
        return type(result)(**{name: _mapped(it, change) for name, it in result.items()})
    if type(result) in (list, tuple):
        return type(result)(_mapped(it, change) for it in result)
    return result
