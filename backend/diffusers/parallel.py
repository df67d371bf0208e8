"""Keeps the collectives of diffusers' context parallelism outside compiled code.

Attention across ranks is a callout. Ranks need not agree on whether a block runs compiled, so each
makes exactly eager's collectives, in eager's order: none in a check, and none a second time.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.errors import Unsupported
from ..base.override import Override
from ..ops import attention, callouts
from ..ops.callouts import Callout, Exchange, Results

CONFIG = "_parallel_config"
_NAME = "attention across GPUs"
_DISPATCH = "diffusers.models.attention_dispatch"
_ACROSS_RANKS = "_templated_context_parallel_attention"  # every backend's way to the other ranks
#: By trace, the result of its latest callout.
_latest: weakref.WeakKeyDictionary[Exchange, Tensor] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Collective(Callout):
    def overrides(self, exchange: Exchange) -> Iterator[Override]:
        yield Override(sys.modules[_DISPATCH], _ACROSS_RANKS, functools.partial(_eager, exchange))


def callouts_of(processors: Iterable[Any]) -> list[Callout]:
    """For a block with these attention processors."""
    ways = [
        (config, getattr(processor, "_attention_backend", None))
        for processor in processors
        if (config := getattr(processor, CONFIG, None)) is not None
    ]
    if not ways:
        return []
    (config, backend), dispatch = ways[0], sys.modules[_DISPATCH]
    if any(other is not config or its_backend != backend for other, its_backend in ways):
        raise Unsupported("its attention layers are spread over GPUs in different ways")
    if not hasattr(dispatch, _ACROSS_RANKS):
        raise Unsupported("this diffusers spreads attention over GPUs in an unknown way")

    def attend(_after: Tensor | None, *arguments: Any) -> Results:
        with attention.redirected():  # a rank's own share gets the fastest kernel
            run = dispatch.dispatch_attention_fn
            return (run(*arguments, backend=backend, parallel_config=config),)

    return [_Collective(_NAME, attend, _rehearsed)]


def traced(*arguments: Any) -> Any:
    """Each call is given the result of the one before, so that no compiler can swap the two."""
    trace = callouts.current()
    (result,) = Callout(_NAME, _shaped, _shaped)(_latest.get(trace), *arguments)
    _latest[trace] = result
    return result


def _eager(exchange: Exchange, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The block's own Python is being checked, or takes over from compiled code."""
    if exchange.is_rehearsal:
        return _rehearsed(None, *args)[0]

    def run() -> Results:
        return (original(*args, **kwargs),)

    return exchange.call(Callout(_NAME, run, run), ())[0]


def _rehearsed(_after: object, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Results:
    """Among this rank's tokens alone."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return (torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2),)


def _shaped(_after: object, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Results:
    return (query.new_empty(*query.shape[:-1], value.shape[-1]),)
