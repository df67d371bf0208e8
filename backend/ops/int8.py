"""Linear layers whose weights are int8, by our kernels or the host's operator: whichever is faster.

The choice is made when the operator runs, so it is no part of compiled code.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.errors import Unsupported
from ..kernels import Kernels, references
from ..kernels.quantised.rounding import Rows, RowStep, Tiling
from ..store.store import Store
from ..torchutil import environment, products
from . import tuning
from .library import define, holding

#: Takes tokens, a weight, its scales, a bias and the size of the rotation's groups, or 0.
HostLinear = Callable[[Tensor, Tensor, Tensor, Tensor | None, int], Tensor]

_FEW_ROWS, _SOME_ROWS, _MEASURED_ROWS = 16, 1024, 4096
_FOR_FEW = (Tiling(16, 64, 256, 4, 3),)
# Each fits the 99 KiB of shared memory that consumer cards give a program.
_FOR_ANY_CARD = (Tiling(128, 128, 64, 4, 4), Tiling(128, 256, 64, 8, 4))
_WITH_COPY_ENGINE = (Tiling(128, 128, 128, 4, 3, True), Tiling(64, 128, 128, 4, 3, True))
# comfy-kitchen's keeps a workspace for each stream, which it allocates and frees by itself.
NOT_CAPTURABLE = "no CUDA graph can hold the host's int8 operator"
_HOST = "host"
_TOLERANCE = 5e-2  # two ways of rounding to 8 bits differ by about a tenth of this

# Microseconds. Only with ours can a step be a CUDA graph, and the host's takes this long to launch.
_HEAD_START = 50.0
_ROWS_AT_ONCE = 2048  # the reference holds their products in 32 bits

_current: ContextVar["Int8Step | None"] = ContextVar("warmstart_int8", default=None)


class Layers(NamedTuple):
    """Those that share an input. Either all have a bias or none has."""

    weights: Sequence[Tensor]
    scales: Sequence[Tensor]
    biases: Sequence[Tensor]
    group: int

    def each(self) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        biases: Sequence[Tensor | None] = self.biases or [None] * len(self.weights)
        return list(zip(self.weights, self.scales, biases, strict=True))


def tilings(capability: tuple[int, int], *, few_rows: bool) -> tuple[Tiling, ...]:
    """Those worth measuring on a card."""
    if few_rows:
        return _FOR_FEW
    if capability[0] < 9:
        return _FOR_ANY_CARD
    return _WITH_COPY_ENGINE + (_FOR_ANY_CARD if capability[0] > 9 else ())


def by_kernels(kernels: Kernels, rows: Rows, layers: Layers, tiling: Tiling | None) -> list[Tensor]:
    given = kernels.int8_rows(rows, layers.group)
    products = (kernels.int8_product(*given, *it, rows.x.dtype, tiling) for it in layers.each())
    return [product.view(*rows.x.shape[:-1], product.shape[1]) for product in products]


def _by_reference(rows: Rows, layers: Layers) -> list[Tensor]:
    x = rows.computed()
    pieces = x.reshape(-1, x.shape[-1]).split(_ROWS_AT_ONCE)
    results = (by_kernels(references(), Rows(piece), layers, None) for piece in pieces)
    whole = map(torch.cat, zip(*results, strict=True))
    return [product.view(*x.shape[:-1], product.shape[1]) for product in whole]


class Int8Step:
    """The ways that one step may multiply in."""

    def __init__(self, tuner: "Int8Tuner", host: HostLinear | None, *, own_kernels: bool) -> None:
        self._tuner, self._host, self._own_kernels = tuner, host, own_kernels
        self.host_calls = 0

    def active(self) -> AbstractContextManager[None]:
        return holding(_current, self)

    def run(self, rows: Rows, layers: Layers) -> list[Tensor]:
        usable = self._own_kernels and rows.x.numel() and rows.suit_kernel(layers.group)
        kernels = self._tuner.kernels(rows.x.device) if usable else None

        def run(rows: Rows, tiling: Tiling | None) -> list[Tensor]:
            if kernels is None or tiling is None:
                return self._by_host(rows, layers)
            return by_kernels(kernels, rows, layers, tiling)

        tiling = None if kernels is None else self._tuner.choose(rows, layers, run)
        self.host_calls += len(layers.weights) * (tiling is None and self._host is not None)
        return run(rows, tiling)

    def _by_host(self, rows: Rows, layers: Layers) -> list[Tensor]:
        if self._host is None:
            return _by_reference(rows, layers)
        if products.is_capturing(rows.x):
            raise Unsupported(NOT_CAPTURABLE)
        x = rows.computed().contiguous()
        return [self._host(x, *layer, layers.group).contiguous() for layer in layers.each()]


class Int8Tuner:
    """Measures once for each shape of layer, and for few, some and many tokens."""

    def __init__(self, store: Store, kernels: Callable[[torch.device], Kernels | None]) -> None:
        self._store, self.kernels = store, kernels
        self._known: dict[Hashable, Tiling | None] = {}
        self.choices: dict[tuple[torch.device, str], str] = {}

    def choose(
        self, rows: Rows, layers: Layers, run: Callable[[Rows, Tiling | None], object]
    ) -> Tiling | None:
        """None stands for the host's operator."""
        x = rows.x
        count = x.numel() // x.shape[-1]
        tokens = "few" if count <= _FEW_ROWS else "some" if count <= _SOME_ROWS else "many"
        widths = "+".join(str(len(weight)) for weight in layers.weights)
        shape = f"{x.dtype}, {tokens} tokens, {rows.width} to {widths}, after {rows.step.value}"
        shape += f", rotated by {layers.group}" * bool(layers.group)
        if (x.device, shape) not in self._known:
            if products.is_capturing(x):
                return None
            capability = torch.cuda.get_device_capability(x.device)
            candidates = tilings(capability, few_rows=tokens == "few")
            self._choose(x.device, shape, candidates, partial(run, rows.first(_MEASURED_ROWS)))
        return self._known[x.device, shape]

    def _choose(
        self,
        device: torch.device,
        shape: str,
        candidates: Sequence[Tiling],
        run: Callable[[Tiling | None], object],
    ) -> None:
        own = {f"warmstart {it.rows}x{it.columns}x{it.depth}": it for it in candidates}
        names, question = [_HOST, *own], {**environment.machine(device), "int8": shape}
        choice = tuning.stored(self._store, question, names) or tuning.fastest(
            self._store, question, names, lambda name: run(own.get(name)),
            head_starts=dict.fromkeys(own, _HEAD_START), doubted=list(own), tolerance=_TOLERANCE,
        )  # fmt: skip
        self._known[device, shape] = own.get(choice)
        self.choices = {**self.choices, (device, shape): choice}


def _linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, group: int) -> Tensor:
    layers = Layers([weight], [scales], [] if bias is None else [bias], group)
    return _by_reference(Rows(x), layers)[0]


def arguments_of(x: Tensor, step: str, *rest: Any) -> tuple[Rows, Layers]:
    """Those of `FUSED`."""
    return Rows(x, RowStep(step), *rest[:5]), Layers(*rest[5:])


def _fused(*arguments: Any) -> list[Tensor]:
    (rows, layers), active = arguments_of(*arguments), _current.get()
    if active is None or rows.x.is_cpu:
        return _by_reference(rows, layers)
    return active.run(rows, layers)


def _results_like(*arguments: Any) -> list[Tensor]:
    rows, layers = arguments_of(*arguments)
    return [rows.x.new_empty(*rows.x.shape[:-1], len(weight)) for weight in layers.weights]


#: What a format calls. It is plain PyTorch, so it serves outside compiled code too.
LINEAR = define(
    "int8_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias, int group) -> Tensor",
    _linear,
    lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)),
)
#: What a pattern puts in its place: the fields of `Rows`, then those of `Layers`.
FUSED = define(
    "int8_fused(Tensor x, str step, Tensor? factor, Tensor? before, Tensor? gain, Tensor? shift, "
    "float eps, Tensor[] weights, Tensor[] scales, Tensor[] biases, int group) -> Tensor[]",
    _fused,
    _results_like,
)
