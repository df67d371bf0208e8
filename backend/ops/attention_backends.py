"""The ways to compute attention."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import Kernels, reference
from ..torchutil import attention_kernels


class Attention(NamedTuple):
    """One call. Its tensors are (samples, heads, tokens, channels)."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    causal: bool = False
    scale: float | None = None


class AttentionBackend:
    name: str
    #: It only launches kernels, so a CUDA graph can hold it.
    capturable = True

    def supports(self, call: Attention) -> bool:
        return True

    def run(self, call: Attention) -> Tensor:
        raise NotImplementedError

    def prepared(self, call: Attention) -> Callable[[Attention], Tensor]:
        """`run`, for calls that differ from this one only in their tensors' values."""
        return self.run


class TorchKernel(AttentionBackend):
    """One of torch's. It leaves the inputs that it rejects to the others."""

    def __init__(self, name: str) -> None:
        self.name, self._order = name, (name, *(other for other in _TORCH if other != name))

    def run(self, call: Attention) -> Tensor:
        return attention_kernels.attend(self._order, *call)

    def prepared(self, call: Attention) -> Callable[[Attention], Tensor]:
        kernel = attention_kernels.first_that_takes(self._order, *call[:5])
        return lambda alike: kernel(*alike)


_TORCH = ("flash", "cudnn", "efficient")
FLASH, CUDNN, EFFICIENT = map(TorchKernel, _TORCH)  # the first is ComfyUI's own choice


class PromptKernel(AttentionBackend):
    """Our own, for the few keys of a prompt."""

    name = "warmstart"

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def supports(self, call: Attention) -> bool:
        return call.mask is None and not call.causal and suits_own_kernel(*call[:3])

    def run(self, call: Attention) -> Tensor:
        scale = call.q.shape[3] ** -0.5 if call.scale is None else call.scale
        return self._kernels.attend(*(x.transpose(1, 2) for x in call[:3]), scale).transpose(1, 2)


def exact_ones(kernels: Kernels | None) -> dict[str, AttentionBackend]:
    own = [] if kernels is None else [PromptKernel(kernels)]
    return {backend.name: backend for backend in (FLASH, CUDNN, EFFICIENT, *own)}


def tokens_outermost(x: Tensor) -> Tensor:
    _, heads, tokens, width = x.shape
    if x.stride() == (tokens * heads * width, width, heads * width, 1):
        return x
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def own_heads(capability: tuple[int, int]) -> tuple[int, ...]:
    """Those of the UNets. The widest needs more shared memory than a consumer card has."""
    return (40, 64, 80, 160) if capability in ((8, 0), (9, 0), (10, 0)) else (40, 64, 80)


@functools.cache
def _own_heads_on(device: torch.device) -> tuple[int, ...]:
    return own_heads(torch.cuda.get_device_capability(device))


def suits_own_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    alike = q.shape[1::2] == k.shape[1::2] == v.shape[1::2] and q.dtype.itemsize == 2
    return alike and q.shape[3] in _own_heads_on(q.device) and 0 < k.shape[2] <= reference.MOST_KEYS
