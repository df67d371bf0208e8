"""Attention as one operator that runs the kernel measured to be fastest on this device.

The compiler treats the operator as opaque, so the choice is no part of compiled code and the
kernels' conditions on sizes add no guards.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..kernels import Kernels, reference
from ..store.store import Store
from ..torchutil import attention_kernels, environment
from . import tuning
from .library import define, holding

# The first is ComfyUI's own choice. Each falls back to the others for inputs that it rejects.
_BACKENDS = ("flash", "cudnn", "efficient")
_ORDERS = {first: (first, *(name for name in _BACKENDS if name != first)) for first in _BACKENDS}
_DEFAULT, _OWN = "flash", "warmstart"
# cuDNN plans for 70 ms at each new size, and builds each kernel for 0.5 s on each machine. So it
# must win by a margin, and is not tried where the first product has few multiplications.
_HEAD_STARTS = {_DEFAULT: 10.0, _OWN: 12.0}  # microseconds; ours is also the quickest to launch
_LEAST_WORK = 2**31
_FEW_KEYS = 512  # up to here it is attention to a prompt, which favours other kernels

_tuner: ContextVar["tuple[AttentionTuner, bool] | None"] = ContextVar("warmstart", default=None)


def own_heads(capability: tuple[int, int]) -> tuple[int, ...]:
    """Those of the UNets. The widest needs more shared memory than a consumer card has."""
    return (40, 64, 80, 160) if capability in ((8, 0), (9, 0), (10, 0)) else (40, 64, 80)


@functools.cache
def _own_heads_on(device: torch.device) -> tuple[int, ...]:
    return own_heads(torch.cuda.get_device_capability(device))


def suits_own_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    alike = q.shape[1::2] == k.shape[1::2] == v.shape[1::2] and q.dtype.itemsize == 2
    return alike and q.shape[3] in _own_heads_on(q.device) and 0 < k.shape[2] <= reference.MOST_KEYS


class AttentionTuner:
    """Measures once for each class of shapes. The store keeps the choice, and so the bits."""

    def __init__(
        self, store: Store, kernels: Callable[[torch.device], Kernels | None] = lambda _: None
    ) -> None:
        self._store, self.kernels = store, kernels
        self.choices: dict[tuple[torch.device, str], str] = {}

    def active(self, *, own_kernel: bool = True) -> AbstractContextManager[None]:
        return holding(_tuner, (self, own_kernel))

    def choose(
        self, q: Tensor, k: Tensor, masked: bool, own: bool, run: Callable[[str], Tensor]
    ) -> str:
        """With `own`, Warmstart's kernel is among the candidates."""
        small = q.numel() * k.shape[2] < _LEAST_WORK
        if small and not own:
            return _DEFAULT
        keys = "few" if k.shape[2] <= _FEW_KEYS else "many"
        shape = f"{q.dtype}, heads of {q.shape[3]}, {keys} keys"
        shape += ", masked" * masked + ", small" * small + ", own kernel too" * own
        if (q.device, shape) not in self.choices:
            if torch.cuda.is_current_stream_capturing():
                return _DEFAULT
            names = [*([_DEFAULT] if small else _BACKENDS), *[_OWN] * own]
            question = {**environment.machine(q.device), "attention": shape}
            if (choice := tuning.stored(self._store, question, names)) is None:
                choice = tuning.fastest(
                    self._store, question, names, run, head_starts=_HEAD_STARTS, doubted=[_OWN]
                )
                if choice == "cudnn" and not masked:
                    _build_both_kernels(q, k)
            self.choices = {**self.choices, (q.device, shape): choice}
        return self.choices[q.device, shape]


def _build_both_kernels(q: Tensor, k: Tensor) -> None:
    """cuDNN has one kernel for token counts that are multiples of 128 and one for the rest.

    Once the driver's cache has both, neither holds up a later size. A machine that was given its
    choice in a bundle builds only what it uses, since it may serve one size for one job.
    """
    if k.shape[2] > _FEW_KEYS:
        with suppress(RuntimeError):
            sample = q.new_zeros(1, 1, 129 if k.shape[2] % 128 == 0 else 128, q.shape[3])
            attention_kernels.attend(["cudnn"], sample, sample, sample, None, False, None)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    def run(name: str) -> Tensor:
        if name == _OWN:
            tokens = (x.transpose(1, 2) for x in (q, k, v))
            result: Tensor = kernels.attend(*tokens, q.shape[3] ** -0.5 if scale is None else scale)
            return result.transpose(1, 2)
        result = attention_kernels.attend(_ORDERS[name], q, k, v, mask, causal, scale)
        return _tokens_outermost(result)

    if not q.is_cuda:
        return _tokens_outermost(attention_kernels.by_default(q, k, v, mask, causal, scale))
    if (active := _tuner.get()) is None:
        return run(_DEFAULT)
    tuner, own = active
    own = own and mask is None and not causal and suits_own_kernel(q, k, v)
    kernels: Any = tuner.kernels(q.device) if own else None
    return run(tuner.choose(q, k, mask is not None, kernels is not None, run))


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
