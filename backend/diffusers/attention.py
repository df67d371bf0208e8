"""Follows diffusers' choice of an attention backend.

Those that end in one of torch's kernels all share one compile, which runs the fastest of these.
Any other, such as FlashAttention 3 or SageAttention, is a callout.
"""

import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..base.errors import Unsupported
from ..ops.callouts import Callout, Results
from ..torchutil import modules
from . import parallel

DISPATCH = "diffusers.models.attention_dispatch"
_BACKEND = "_attention_backend"
_TORCHS = ("native", "_native_cudnn", "_native_efficient", "_native_flash", "_native_math")


def settings_of(processor: object) -> Mapping[str, object]:
    """Its attributes, without a choice that changes nothing for compiled code."""
    own = vars(processor)
    if own.get(parallel.CONFIG) is not None:  # all ranks and ways to spread share one compile
        own = own | {parallel.CONFIG: True}
    if _is_torchs(own.get(_BACKEND)) and _is_torchs(getattr(type(processor), _BACKEND, None)):
        return {name: value for name, value in own.items() if name != _BACKEND}
    return own


def callouts_of(block: nn.Module) -> list[Callout]:
    """Raises `Unsupported` if a choice for the whole process has changed its attention."""
    require_usual_dispatch()
    processors = list(_processors(block))
    chosen: set[Any] = {getattr(processor, _BACKEND, None) for processor in processors}
    own = [_callout(backend) for backend in sorted(b for b in chosen if not _is_torchs(b))]
    return own + parallel.callouts_of(processors)


def require_usual_dispatch() -> None:
    if (registry := getattr(sys.modules.get(DISPATCH), "_AttentionBackendRegistry", None)) is None:
        return
    if not _is_torchs(active := registry.get_active_backend()[0]):
        raise Unsupported(
            f"{active.value} attention is chosen for all models; use set_attention_backend"
        )
    for name in _TORCHS:
        if getattr(registry._backends[name], "__globals__", {}).get("__name__") != DISPATCH:
            raise Unsupported(f"other code replaced the attention backend {name}")


def traced_dispatch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    attention_kwargs: dict[str, Any] | None = None,
    *,
    backend: Any = None,
    parallel_config: Any = None,
) -> Any:
    """Stands in for `dispatch_attention_fn` in a trace."""
    if attn_mask is not None and not issubclass(type(attn_mask), Tensor):
        raise Unsupported("its attention has a block mask, which compiled code cannot take")
    if attention_kwargs:
        raise Unsupported("its attention has options that Warmstart does not know")
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if parallel_config is not None:
        return parallel.traced(*arguments)
    if _is_torchs(backend):
        return sys.modules[DISPATCH]._native_attention(*arguments)
    return replace(_callout(backend), like=_result_like)(*arguments)[0]


def _is_torchs(backend: object) -> bool:
    return backend is None or backend in _TORCHS


def _processors(module: nn.Module) -> Iterator[object]:
    for child in modules.child_table(module).values():
        if child is not None and modules.child_table(child):
            yield from _processors(child)
    yield vars(module).get("processor") or modules.child_table(module).get("processor")


@functools.cache
def _callout(backend: Any) -> Callout:
    def attend(*arguments: Any) -> Results:
        return (sys.modules[DISPATCH].dispatch_attention_fn(*arguments, backend=backend),)

    name = getattr(backend, "value", backend)
    return Callout(f"{name} attention", attend, attend, repeatable=True)


def _result_like(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Results:
    return (query.new_empty(*query.shape[:-1], value.shape[-1]),)
