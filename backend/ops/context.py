"""What our operators may use while a model runs. A graph cannot carry it, so a variable does."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..base.errors import Unsupported, is_out_of_memory, summary
from ..base.options import Options
from ..base.status import Status
from ..kernels import Kernels
from .attention_backends import AttentionBackend
from .library import Holding
from .tuning import Tuner

#: Takes tokens, a weight, its scales, a bias and the size of the rotation's groups, or 0.
HostLinear = Callable[[Tensor, Tensor, Tensor, Tensor | None, int], Tensor]


class KernelLoader:
    """Loads our kernels once for each device."""

    def __init__(self, folder: Path | None, status: Status) -> None:
        self._folder, self._status = folder, status
        self._loaded: dict[torch.device, Kernels] = {}
        self._problems: dict[torch.device, str] = {}
        self._failed: set[tuple[str, torch.device]] = set()
        self._with_fallbacks: dict[torch.device, Kernels] = {}

    def find(self, device: torch.device) -> Kernels | None:
        if device not in self._loaded and device not in self._problems:
            try:
                self._loaded[device] = kernels.load(device, self._folder)
            except Unsupported as error:
                self._problems[device] = str(error)
        return self._loaded.get(device)

    def load(self, device: torch.device) -> Kernels:
        """Raises `Unsupported` if they do not work there."""
        if (found := self.find(device)) is None:
            raise Unsupported(self._problems[device])
        return found

    def with_fallbacks(self, device: torch.device) -> Kernels:
        """A kernel that Triton cannot build here costs its own gain, and not the block's."""
        if device not in self._with_fallbacks:
            calls = (partial(self._call, name, device) for name in Kernels._fields)
            self._with_fallbacks[device] = Kernels(*calls)
        return self._with_fallbacks[device]

    def _call(self, name: str, device: torch.device, *args: Any) -> Any:
        if (name, device) not in self._failed and (found := self.find(device)) is not None:
            try:
                return getattr(found, name)(*args)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._failed.add((name, device))
                self._status.say_once(f"the {name} kernel is not used: {summary(error)}.")
        return getattr(kernels.references(), name)(*args)


@dataclass(eq=False)
class OperatorContext:
    """One run's. Outside any, operators run their references."""

    loader: KernelLoader
    tuner: Tuner
    options: Options
    host_int8: HostLinear | None = None
    #: The user's choice. It takes the place of the fastest exact one, wherever it can.
    attention: AttentionBackend | None = None
    host_calls: int = 0  # from compiled code to the host's operators, so far
    #: Set when an operator has done what no CUDA graph can hold.
    uncapturable: str | None = None

    def active(self) -> AbstractContextManager[None]:
        return Holding(current, self)

    def own_kernels(self, device: torch.device) -> Kernels | None:
        return self.loader.find(device) if self.options.uses("kernels") else None


current: ContextVar[OperatorContext | None] = ContextVar("warmstart_operators", default=None)


def exact() -> AbstractContextManager[None]:
    """For a comparison with the host's own block, which knows of no approximate attention."""
    now = current.get()
    if now is None or now.attention is None or now.attention.exact:
        return nullcontext()
    return replace(now, attention=None).active()


def kernels_or_references(device: torch.device) -> Kernels:
    context = current.get()
    if context is None or not context.options.uses("kernels"):
        return kernels.references()
    return context.loader.with_fallbacks(device)
