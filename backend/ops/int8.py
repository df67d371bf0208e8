"""Linear layers whose weights are int8, by our kernels or the host's operator: whichever is faster.

The choice is made when the operator runs, so it is no part of compiled code.
All of our tilings give the same bits.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.errors import NoCode, Unsupported
from ..kernels import Kernels, references
from ..kernels.quantised.rounding import Rows, RowStep, Tiling
from ..torchutil import devices, products
from . import context, tuning
from .library import define
from .tuning import Candidate, Question

_FEW_ROWS, _SOME_ROWS, _MEASURED_ROWS = 16, 1024, 4096
_FOR_FEW = (Tiling(16, 64, 256, 4, 3),)
# Each fits the 99 KiB of shared memory that consumer cards give a program.
_FOR_ANY_CARD = (Tiling(128, 128, 64, 4, 4), Tiling(128, 256, 64, 8, 4))
_WITH_COPY_ENGINE = (Tiling(128, 128, 128, 4, 3, True), Tiling(64, 128, 128, 4, 3, True))
_FOR_HOPPER = (Tiling(128, 256, 128, 8, 4, True, resident=True),)
# comfy-kitchen's keeps a workspace for each stream, which it allocates and frees by itself.
_NOT_CAPTURABLE = "no CUDA graph can hold the host's int8 operator"
_HOST = "host"
_TOLERANCE = 5e-2  # two ways of rounding to 8 bits differ by about a tenth of this

# Microseconds. Only with ours can a step be a CUDA graph, and the host's takes this long to launch.
_HEAD_START = 50.0
# Seconds, after which a run that does not wait starts no more timings. A worker cannot take them,
# since it lacks the host's operator.
_MOST_TIMING = 0.15
_ROWS_AT_ONCE = 2048  # the reference holds their products in 32 bits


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
    return _WITH_COPY_ENGINE + (_FOR_ANY_CARD if capability[0] > 9 else _FOR_HOPPER)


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


def multiply(now: context.OperatorContext, rows: Rows, layers: Layers) -> list[Tensor]:
    device = rows.x.device
    usable = devices.is_nvidia(device) and now.options.uses("int8") and rows.x.numel()
    kernels = now.own_kernels(device) if usable and rows.suit_kernel(layers.group) else None
    if kernels is not None and (tiling := _fastest(now, kernels.own, rows, layers)) is not None:
        with suppress(Unsupported):  # a form is on order, or cannot be had
            return by_kernels(kernels.own, rows, layers, tiling)
    if now.host_int8 is not None:
        now.host_calls += len(layers.weights)
        now.uncapturable = _NOT_CAPTURABLE
    return _by_host(now.host_int8, rows, layers)


def _by_host(linear: context.HostLinear | None, rows: Rows, layers: Layers) -> list[Tensor]:
    if linear is None:
        return _by_reference(rows, layers)
    if products.is_capturing(rows.x):
        raise Unsupported(_NOT_CAPTURABLE)
    x = rows.computed().contiguous()
    return [linear(x, *layer, layers.group).contiguous() for layer in layers.each()]


def _fastest(
    now: context.OperatorContext, kernels: Kernels, rows: Rows, layers: Layers
) -> Tiling | None:
    """None stands for the host's operator. It is measured for few, some and many tokens."""
    x = rows.x
    count = x.numel() // x.shape[-1]
    tokens = "few" if count <= _FEW_ROWS else "some" if count <= _SOME_ROWS else "many"
    widths = "+".join(str(len(weight)) for weight in layers.weights)
    shape = f"{x.dtype}, {tokens} tokens, {rows.width} to {widths}, after {rows.step.value}"
    shape += f", rotated by {layers.group}" * bool(layers.group)
    question, own = Question("int8", x.device, shape), _named_tilings(x.device, tokens == "few")
    if question not in now.decided:
        if now.tuner.known(question, [_HOST, *own]) is None and _may_measure(now, x):
            sample, started = rows.first(_MEASURED_ROWS), time.monotonic()
            candidates = {_HOST: Candidate(partial(_by_host, now.host_int8, sample, layers))}
            for name, tiling in own.items():
                run = partial(by_kernels, kernels, sample, layers, tiling)
                candidates[name] = Candidate(run, _HEAD_START, _TOLERANCE)
            with suppress(NoCode):
                now.tuner.note(question, tuning.measure(candidates))
            now.timing_seconds += time.monotonic() - started
        now.decided[question] = now.tuner.choices.get(question)
    if (choice := now.decided[question]) is None:
        now.uncapturable = "its int8 products are yet to be timed"
    return own.get(choice)


def _may_measure(now: context.OperatorContext, x: Tensor) -> bool:
    has_time = now.orders is None or now.timing_seconds < _MOST_TIMING
    return has_time and not products.is_capturing(x)


@cache
def _named_tilings(device: torch.device, few_rows: bool) -> dict[str, Tiling]:
    found = tilings(torch.cuda.get_device_capability(device), few_rows=few_rows)
    return {f"warmstart {it.rows}x{it.columns}x{it.depth}": it for it in found}


def _linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, group: int) -> Tensor:
    layers = Layers([weight], [scales], [] if bias is None else [bias], group)
    return _by_reference(Rows(x), layers)[0]


def arguments_of(x: Tensor, step: str, *rest: Any) -> tuple[Rows, Layers]:
    """Those of `FUSED`."""
    return Rows(x, RowStep(step), *rest[:5]), Layers(*rest[5:])


def products_of(rows: Rows, layers: Layers) -> list[Tensor]:
    if (now := context.current.get()) is None or rows.x.is_cpu:
        return _by_reference(rows, layers)
    return multiply(now, rows, layers)


def empty_products(rows: Rows, layers: Layers) -> list[Tensor]:
    return [rows.x.new_empty(*rows.x.shape[:-1], len(weight)) for weight in layers.weights]


#: What a format calls. It is plain PyTorch, so it serves outside compiled code too.
LINEAR = define(
    "int8_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias, int group) -> Tensor",
    _linear,
    lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)),
)
#: The fields of `Rows`, then those of `Layers`.
FUSED_ARGUMENTS = (
    "Tensor x, str step, Tensor? factor, Tensor? before, Tensor? gain, Tensor? shift, "
    "float eps, Tensor[] weights, Tensor[] scales, Tensor[] biases, int group"
)
#: What a pattern puts in the place of `LINEAR`.
FUSED = define(
    f"int8_fused({FUSED_ARGUMENTS}) -> Tensor[]",
    lambda *arguments: products_of(*arguments_of(*arguments)),
    lambda *arguments: empty_products(*arguments_of(*arguments)),
)
