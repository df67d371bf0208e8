"""Attention as one operator that runs the kernel measured to be fastest on this device.

The compiler treats the operator as opaque, so the choice is no part of compiled code and the
kernels' conditions on sizes add no guards.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.errors import is_out_of_memory
from ..base.status import log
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
    if (result := as_chosen(call)) is not None:
        return result
    if not call.q.is_cuda:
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


def as_chosen(call: Attention) -> Tensor | None:
    """None if the user has chosen nothing that takes this call."""
    if (choice := context.attention.get()) is None:
        return None
    with context.exact():  # for whatever attention is computed on the way
        if (backend := choice.pick(call)) is None:
            return None
        if not backend.capturable and (now := context.current.get()):
            now.uncapturable = f"no CUDA graph can hold {backend.name} attention"
        return tokens_outermost(backend.run(call))


def as_chosen_if_room(call: Attention) -> Tensor | None:
    """For uncompiled code, which has nothing else to fall back on."""
    try:
        return as_chosen(call)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    log.warning("Warmstart: VRAM ran out, so a call of attention is dense.")
    return None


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


def _as_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Attention | None:
    """Takes the arguments of torch's function."""
    if dropout_p or not query.ndim == key.ndim == value.ndim == 4:
        return None
    if query.shape[0] != key.shape[0] or (query.shape[1] != key.shape[1] and not enable_gqa):
        return None
    return Attention(query, key, value, attn_mask, is_causal, scale)


def _by_operator(call: Attention) -> Tensor:
    # The kernels lay their result out like the query, and the next layer wants whole tokens.
    q = call.q.transpose(1, 2).contiguous().transpose(1, 2)
    result: Tensor = torch.ops.warmstart.attention(q, *call[1:])
    return result


class redirected(TorchFunctionMode):
    """While it is active, torch's attention function calls the operator, or another function."""

    def __init__(self, to: Callable[[Attention], Tensor | None] = _by_operator) -> None:
        super().__init__()
        self._to = to

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = _as_call(*args, **kwargs) if func is F.scaled_dot_product_attention else None
        result = None if call is None else self._to(call)
        return func(*args, **kwargs) if result is None else result


def with_chosen(eager: Callable[..., Any]) -> Callable[..., Any]:
    """So that uncompiled code attends as compiled code would."""
    if context.attention.get() is None:
        return eager

    def call(*args: Any, **kwargs: Any) -> Any:
        with redirected(as_chosen_if_room):
            return eager(*args, **kwargs)

    return call
