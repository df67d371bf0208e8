"""Attention as one operator that runs the kernel measured to be fastest on this device.

The compiler treats the operator as opaque, so the choice is no part of compiled code and the
kernels' conditions on sizes add no guards.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..torchutil import attention_kernels
from ..torchutil.compare import tolerance_of
from . import context
from .attention_backends import CUDNN, EFFICIENT, FLASH, Attention, AttentionBackend, PromptKernel
from .library import define
from .tuning import Candidate, Question

# cuDNN plans for 70 ms at each new size, and builds each kernel for 0.5 s on each machine. So it
# must win by a margin, and is not tried where the first product has few multiplications.
_HEAD_STARTS = {FLASH.name: 10.0, PromptKernel.name: 12.0}  # microseconds; ours launches quickest
_LEAST_WORK = 2**31
_FEW_KEYS = 512  # up to here it is attention to a prompt, which favours other kernels


def attend(*arguments: Any) -> Tensor:
    """Takes the fields of `Attention`."""
    call, now = Attention(*arguments), context.current.get()
    if now and now.attention and now.attention.supports(call):
        if not now.attention.capturable:
            now.uncapturable = f"no CUDA graph can hold {now.attention.name} attention"
        result = now.attention.run(call)
    elif not call.q.is_cuda:
        result = attention_kernels.by_default(*call)
    else:
        result = (fastest(now, call) if now and now.options.uses("attention") else FLASH).run(call)
    return _tokens_outermost(result)


def fastest(now: context.OperatorContext, call: Attention) -> AttentionBackend:
    """Of the exact ones. It is measured once for each class of shapes."""
    q, k, masked = call.q, call.k, call.mask is not None
    small = q.numel() * k.shape[2] < _LEAST_WORK
    backends: list[AttentionBackend] = [FLASH] if small else [FLASH, CUDNN, EFFICIENT]
    kernels = now.own_kernels(q.device) if k.shape[2] <= _FEW_KEYS else None
    if own := kernels is not None and (prompt := PromptKernel(kernels)).supports(call):
        backends.append(prompt)
    if len(backends) == 1:
        return FLASH
    shape = f"{q.dtype}, heads of {q.shape[3]}, {'few' if k.shape[2] <= _FEW_KEYS else 'many'} keys"
    shape += ", masked" * masked + ", small" * small + ", own kernel too" * own
    question, by_name = Question("attention", q.device, shape), {it.name: it for it in backends}
    if (choice := now.tuner.choices.get(question)) is None:
        candidates = {name: _candidate(backend, call) for name, backend in by_name.items()}
        choice = now.tuner.choose(question, candidates, partial(_build_both_kernels, call))
    return by_name[choice]


def _candidate(backend: AttentionBackend, call: Attention) -> Candidate:
    tolerance = tolerance_of(call.q.dtype) if isinstance(backend, PromptKernel) else None
    head_start = _HEAD_STARTS.get(backend.name, 0.0)
    return Candidate(lambda: _tokens_outermost(backend.run(call)), head_start, tolerance)


def _build_both_kernels(call: Attention, choice: str) -> None:
    """cuDNN has one kernel for token counts that are multiples of 128 and one for the rest.

    Once the driver's cache has both, neither holds up a later size. A machine that was given its
    choice in a bundle builds only what it uses, since it may serve one size for one job.
    """
    keys = call.k.shape[2]
    if choice == CUDNN.name and call.mask is None and keys > _FEW_KEYS:
        with suppress(RuntimeError):
            sample = call.q.new_zeros(1, 1, 129 if keys % 128 == 0 else 128, call.q.shape[3])
            attention_kernels.attend([CUDNN.name], *Attention(sample, sample, sample))


def _tokens_outermost(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _result_like(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)


OPERATOR = define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale) -> Tensor",
    attend,
    _result_like,
)


def _redirect(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if dropout_p or not query.ndim == key.ndim == value.ndim == 4:
        return None
    if query.shape[0] != key.shape[0] or (query.shape[1] != key.shape[1] and not enable_gqa):
        return None
    # The kernels lay their result out like the query, and the next layer wants whole tokens.
    result: Tensor = torch.ops.warmstart.attention(
        _tokens_outermost(query), key, value, attn_mask, is_causal, scale
    )
    return result


class redirected(TorchFunctionMode):
    """While it is active, torch's attention function calls the operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            result = _redirect(*args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)
