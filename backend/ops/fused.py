"""The operators that patterns put in a graph. The compiler treats them as opaque."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.errors import is_out_of_memory, summary
from ..base.status import Status
from ..kernels import Kernels, references
from ..kernels.quantised import rounding
from ..torchutil import products
from . import attention
from .library import define, holding

_current: ContextVar["Fused | None"] = ContextVar("warmstart_fused", default=None)
_with_kernels = ContextVar("warmstart_kernels", default=False)


class Fused:
    """What the operators use while it is active. Without it they run their references."""

    def __init__(self, kernels: Callable[[torch.device], Kernels | None], status: Status) -> None:
        self._kernels, self._status = kernels, status
        self._failed: set[tuple[str, torch.device]] = set()
        self._guarded: dict[torch.device, Kernels] = {}
        #: By shape: whether one product over several weights has the bits of one for each.
        self.same_bits: dict[Hashable, bool] = {}

    @contextmanager
    def active(self, with_kernels: bool = True) -> Iterator[None]:
        with holding(_current, self), holding(_with_kernels, with_kernels):
            yield

    def kernels(self, device: torch.device) -> Kernels:
        if device not in self._guarded:
            self._guarded[device] = Kernels(
                *(partial(self._call, name, device) for name in Kernels._fields)
            )
        return self._guarded[device]

    def _call(self, name: str, device: torch.device, *args: Any) -> Any:
        """A kernel that Triton cannot build here costs its own gain, and not the block's."""
        kernels = None if (name, device) in self._failed else self._kernels(device)
        if kernels is not None:
            try:
                return getattr(kernels, name)(*args)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._failed.add((name, device))
                self._status.say_once(f"the {name} kernel is not used: {summary(error)}.")
        return getattr(references(), name)(*args)


def active_kernels(device: torch.device) -> Kernels:
    fused = _current.get()
    return fused.kernels(device) if fused and _with_kernels.get() else references()


def _kernel(name: str) -> Callable[..., Any]:
    def run(first: Any, *rest: Any) -> Any:
        x = first if isinstance(first, Tensor) else first[-1]
        return getattr(active_kernels(x.device) if x.numel() else references(), name)(first, *rest)

    return run


def _accumulate(total: Tensor, x: Tensor, weight: Tensor) -> None:
    total.view(-1, len(weight)).addmm_(x.reshape(-1, x.shape[-1]), weight.T)


def _project(x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """One product if the weights lie next to each other, as dynamic VRAM puts a layer's.

    A picture must not depend on where its weights lie, so each shape is checked once.
    """
    order = sorted(range(len(weights)), key=lambda index: weights[index].data_ptr())
    fused, kind = _current.get(), (x.device, x.dtype, x.shape, weights[0].shape, len(weights))
    same = None if fused is None else fused.same_bits.get(kind)
    joined = None if same is False else products.joined([weights[index] for index in order])
    if fused is None or joined is None or (same is None and products.is_capturing(x)):
        return [F.linear(x, weight) for weight in weights]
    pieces = F.linear(x, joined).chunk(len(weights), -1)
    together = [pieces[order.index(index)] for index in range(len(weights))]
    if same:
        return together
    apart = [F.linear(x, weight) for weight in weights]
    fused.same_bits[kind] = all(map(torch.equal, together, apart))
    return apart


def _project_and_attend(
    x: Tensor, context: Tensor | None, weights: Sequence[Tensor], heads: int, scale: float | None
) -> Tensor:
    if context is None:
        projected = _project(x, weights)
    else:
        projected = [F.linear(x, weights[0]), *_project(context, weights[1:])]
    q, k, v = (tensor.unflatten(2, (heads, -1)).transpose(1, 2) for tensor in projected)
    return attention.attend(q, k, v, None, False, scale)


def _attended_like(x: Tensor, _: Any, weights: Sequence[Tensor], heads: int, __: Any) -> Tensor:
    return x.new_empty(*x.shape[:2], heads, len(weights[0]) // heads).transpose(1, 2)


def _rotated_like(parts: Sequence[Tensor], *_: object) -> Tensor:
    samples, _tokens, *rest = parts[0].shape
    return parts[0].new_empty(samples, sum(part.shape[1] for part in parts), *rest)


def _quantised_like(x: Tensor, before: Tensor | None, _: Any) -> tuple[Tensor, Tensor]:
    rows, width = x.shape[0], x.shape[1] + (0 if before is None else before.shape[1])
    return x.new_empty(rows, width, dtype=rounding.FP8), x.new_empty(rows, 1, dtype=torch.float32)


ACCUMULATE = define(
    "accumulate(Tensor(a!) total, Tensor x, Tensor weight) -> ()", _accumulate, lambda *_: None
)
LINEAR_GELU = define(
    "linear_gelu(Tensor x, Tensor weight, Tensor bias) -> Tensor",
    products.linear_gelu,
    lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight)),
)
GEGLU = define(
    "geglu(Tensor x, Tensor weight, Tensor bias) -> Tensor",
    _kernel("geglu"),
    lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight) // 2),
)
PROJECT_AND_ATTEND = define(
    "project_and_attend(Tensor x, Tensor? context, Tensor[] weights, int heads, float? scale) "
    "-> Tensor",
    _project_and_attend,
    _attended_like,
)
ROPE = define(
    "rope(Tensor[] parts, Tensor[] weights, float eps, Tensor matrices, bool halves) -> Tensor",
    _kernel("rope"),
    _rotated_like,
)
QUANTISE = define(
    "quantise(Tensor x, Tensor? before, Tensor? scale) -> (Tensor, Tensor)",
    _kernel("quantise"),
    _quantised_like,
)
