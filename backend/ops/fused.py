"""The operators that patterns put in a graph. The compiler treats them as opaque."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import references
from ..kernels.quantised import rounding
from ..torchutil import products
from . import attention, context
from .library import define


def _kernel(name: str) -> Callable[..., Any]:
    def run(first: Any, *rest: Any) -> Any:
        x = first if isinstance(first, Tensor) else first[-1]
        return getattr(
            context.kernels_or_references(x.device) if x.numel() else references(), name
        )(first, *rest)

    return run


def _accumulate(total: Tensor, x: Tensor, weight: Tensor) -> None:
    total.view(-1, len(weight)).addmm_(x.reshape(-1, x.shape[-1]), weight.T)


def _project(x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """One product if the weights lie next to each other, as dynamic VRAM puts a layer's.

    A picture must not depend on where its weights lie, so each shape is checked once.
    """
    now = context.current.get()
    joined, places = (None, []) if now is None else _joined(now, weights)
    if now is None or joined is None:
        return [F.linear(x, weight) for weight in weights]
    kind = x.device, x.dtype, x.shape, joined.shape, len(places)
    same = now.tuner.same_bits.get(kind)
    if same is False or (same is None and products.is_capturing(x)):
        return [F.linear(x, weight) for weight in weights]
    pieces = F.linear(x, joined).chunk(len(places), -1)
    together = [pieces[place] for place in places]
    if same:
        return together
    apart = [F.linear(x, weight) for weight in weights]
    now.tuner.same_bits[kind] = all(map(torch.equal, together, apart))
    return apart


def _joined(
    now: context.OperatorContext, weights: Sequence[Tensor]
) -> tuple[Tensor | None, list[int]]:
    """With each weight's place in it. The view owns nothing, so it serves whatever lies there."""
    layouts = tuple((w.data_ptr(), w.dtype, w.shape, w.is_contiguous()) for w in weights)
    found: tuple[Tensor | None, list[int]] | None = now.decided.get(layouts)
    if found is None:
        order = sorted(range(len(weights)), key=lambda index: layouts[index][0])
        joined = products.joined([weights[index] for index in order])
        found = now.decided[layouts] = joined, [order.index(i) for i in range(len(order))]
    return found


def _project_and_attend(
    x: Tensor, prompt: Tensor | None, weights: Sequence[Tensor], heads: int, scale: float | None
) -> Tensor:
    if prompt is None:
        projected = _project(x, weights)
    else:
        projected = [F.linear(x, weights[0]), *_project(prompt, weights[1:])]
    q, k, v = (torch.unflatten(tensor, 2, (heads, -1)).transpose(1, 2) for tensor in projected)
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
ROPE_IN_PLACE = define(
    "rope_in_place(Tensor(a!) x, Tensor[] weights, float eps, Tensor matrices, bool halves) -> ()",
    _kernel("rope_in_place"),
    lambda *_: None,
)
QUANTISE = define(
    "quantise(Tensor x, Tensor? before, Tensor? scale) -> (Tensor, Tensor)",
    _kernel("quantise"),
    _quantised_like,
)
