"""What our operators may use while a model runs. A graph cannot carry it, so a variable does."""

import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..base.errors import Unsupported
from ..base.options import Options
from ..kernels import Kernels
from .attention_backends import Attention, AttentionBackend
from .library import Holding
from .orders import Orders
from .own_kernels import KernelLoader, RunKernels
from .tuning import Tuner

#: Takes tokens, a weight, its scales, a bias and the size of the rotation's groups, or 0.
HostLinear = Callable[[Tensor, Tensor, Tensor, Tensor | None, int], Tensor]


@dataclass(eq=False)
class OperatorContext:
    """One run's. Outside any, operators run their references."""

    loader: KernelLoader
    tuner: Tuner
    options: Options
    host_int8: HostLinear | None = None
    #: None if the run waits for builds and timings.
    orders: Orders | None = None
    host_calls: int = 0  # from compiled code to the host's operators, so far
    #: Set when an operator has done what no CUDA graph can hold.
    uncapturable: str | None = None
    #: What an operator has worked out for a kind of call. It holds for the whole run.
    decided: dict[Hashable, Any] = field(default_factory=dict)
    #: This step's size has not been in use for long enough to pay for slow preparations.
    size_is_new: bool = False
    timing_seconds: float = 0.0  # that the run has spent on timings itself
    _kernels: dict[torch.device, RunKernels | None] = field(default_factory=dict)

    @property
    def edition(self) -> Hashable:
        """Part of a graph's key, so that no graph keeps the stand-in for what has since come."""
        return 0 if self.orders is None else self.orders.edition, self.size_is_new

    def begin_step(self, model: str, inputs: Iterable[object], planned_steps: int | None) -> None:
        """The first tensor among `inputs` has the step's size. A run that waits has no new ones."""
        x = next((it for it in inputs if isinstance(it, Tensor)), None)
        if x is None or not x.is_cuda:
            return
        if (is_new := self.decided.get(size := (model, x.dtype, x.shape))) is None:
            name = f"{model}, {x.dtype}, {list(x.shape)}"
            steps = math.inf if self.orders is None else planned_steps or 1
            is_new = not self.tuner.is_in_use(x.device, name, steps)
        self.size_is_new = self.decided[size] = is_new

    def active(self) -> AbstractContextManager[None]:
        return Holding(current, self)

    def own_kernels(self, device: torch.device) -> RunKernels | None:
        if device not in self._kernels:
            self._kernels[device] = None
            with suppress(Unsupported):
                self._kernels[device] = self.loader.for_run(device, self.options, self.orders)
        return self._kernels[device]


current: ContextVar[OperatorContext | None] = ContextVar("warmstart_operators", default=None)


class AttentionChoice(NamedTuple):
    """The user's, for one call of a model."""

    key: Hashable  # all that decides what `pick` does; graphs are kept by it
    #: What takes the place of exact attention in a call, if anything.
    pick: Callable[[Attention], AttentionBackend | None]


attention: ContextVar[AttentionChoice | None] = ContextVar("warmstart_attention", default=None)


def exact() -> AbstractContextManager[None]:
    """For a comparison with the host's own block, which knows of no approximate attention."""
    return Holding(attention, None)


def kernels_or_references(device: torch.device) -> Kernels:
    context = current.get()
    found = None if context is None else context.own_kernels(device)
    return kernels.references() if found is None else found.or_references
