"""Attention as one operator that runs the kernel measured to be fastest on this device.

The compiler treats the operator as opaque, so the choice is no part of compiled code and the
kernels' conditions on sizes add no guards.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..torchutil import attention_kernels, products
from . import attention_trial, context
from .attention_backends import (
    CUDNN,
    EFFICIENT,
    FLASH,
    Attention,
    AttentionBackend,
    PromptKernel,
    exact_ones,
    tokens_outermost,
)
from .library import define
from .tuning import Question

# cuDNN plans for 90 ms at each size, so it is not tried where the first product has few
# multiplications. At a new size it must be about as large as Flux's, which pays within a few steps.
_LEAST_WORK, _LEAST_WORK_AT_NEW_SIZE = 2**31, 3 * 2**34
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
    elif now is None:
        result = FLASH.run(call)
    else:
        layouts = [None if x is None else (x.dtype, x.shape, x.stride()) for x in call[:4]]
        if (run := now.decided.get(kind := (call.causal, now.size_is_new, *layouts))) is None:
            backend = fastest(now, call) if now.options.uses("attention") else FLASH
            run = now.decided[kind] = backend.prepared(call)
        result = run(call)
    return tokens_outermost(result)


def fastest(now: context.OperatorContext, call: Attention) -> AttentionBackend:
    """Of the exact ones. It is measured once for each class of shapes; until then it is stock's."""
    q, k, masked = call.q, call.k, call.mask is not None
    small = q.numel() * k.shape[2] < (_LEAST_WORK_AT_NEW_SIZE if now.size_is_new else _LEAST_WORK)
    names = [FLASH.name] if small else [FLASH.name, CUDNN.name, EFFICIENT.name]
    kernels = now.own_kernels(q.device) if k.shape[2] <= _FEW_KEYS else None
    if own := kernels is not None and PromptKernel(kernels.own).supports(call):
        names.append(PromptKernel.name)
    shape = f"{q.dtype}, heads of {q.shape[3]}, {'few' if k.shape[2] <= _FEW_KEYS else 'many'} keys"
    shape += ", masked" * masked + ", small" * small + ", own kernel too" * own
    question = Question("attention", q.device, shape)
    if len(names) == 1 or (now.orders is not None and now.orders.is_late(question)):
        return FLASH
    if now.tuner.known(question, names) is None and not products.is_capturing(q):
        trial = attention_trial.describe(call, names)
        if now.orders is not None:
            now.orders.measure(now.tuner, question, trial)
            return FLASH
        backends = exact_ones(kernels.own if kernels else None)
        now.tuner.note(question, attention_trial.run(trial, q.device, backends))
    choice = now.tuner.choices.get(question, FLASH.name)
    return exact_ones(kernels.or_references if kernels else None)[choice]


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
        query.transpose(1, 2).contiguous().transpose(1, 2), key, value, attn_mask, is_causal, scale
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
