"""Times the attention backends on noise that is shaped like a call. Any process can do that."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..torchutil.compare import tolerance_of
from . import tuning
from .attention_backends import (
    CUDNN,
    FLASH,
    Attention,
    AttentionBackend,
    PromptKernel,
    tokens_outermost,
)

# cuDNN must win by a margin, since it plans anew for each size. Ours launches quickest.
_HEAD_STARTS = {FLASH.name: 10.0, PromptKernel.name: 12.0}  # microseconds
# So much fills any GPU, and leaves a worker's tensors within about 200 MiB.
_MOST_TOKENS, _MOST_HEADS = 4096, 40
_REPEATS = 9  # a worker shares the GPU with a job, so only some calls are undisturbed
#: A multiple of both of cuDNN's tiles, of the smaller one, and of neither.
_KINDS_OF_COUNT = (1024, 1088, 1090)


def describe(call: Attention, names: list[str]) -> dict[str, Any]:
    """Ready for JSON."""
    samples, heads, queries, width = call.q.shape
    return {
        "names": names,
        "dtype": _name(call.q.dtype),
        "mask": None if call.mask is None else _name(call.mask.dtype),
        "causal": call.causal,
        "samples": min(samples, max(_MOST_HEADS // heads, 1)),
        "heads": [heads, call.k.shape[1]],
        "tokens": [min(queries, _MOST_TOKENS), min(call.k.shape[2], _MOST_TOKENS)],
        "widths": [width, call.v.shape[3]],
    }


def run(
    trial: dict[str, Any], device: torch.device, backends: Mapping[str, AttentionBackend]
) -> tuning.Answer:
    call = _noise(trial, device)
    candidates = {name: _candidate(backends[name], call) for name in trial["names"]}
    answer = tuning.measure(candidates, _REPEATS)
    if answer.choice == CUDNN.name:
        _build_all_kernels(trial, device)
    return answer


def _candidate(backend: AttentionBackend, call: Attention) -> tuning.Candidate:
    tolerance = tolerance_of(call.q.dtype) if isinstance(backend, PromptKernel) else None
    head_start = _HEAD_STARTS.get(backend.name, 0.0)
    return tuning.Candidate(lambda: tokens_outermost(backend.run(call)), head_start, tolerance)


def _build_all_kernels(trial: dict[str, Any], device: torch.device) -> None:
    """Which kernel cuDNN needs depends on whether its tiles divide the counts of tokens.

    Each takes half a second to build. Once the driver's cache has them, none holds up a later size.
    """
    queries, keys = trial["tokens"]
    for count in _KINDS_OF_COUNT:
        tokens = count, count if keys == queries else keys
        with suppress(RuntimeError):
            CUDNN.run(_noise(trial | {"tokens": tokens}, device))


def _noise(trial: dict[str, Any], device: torch.device) -> Attention:
    generator = torch.Generator(device).manual_seed(0)
    dtype = getattr(torch, trial["dtype"])
    noise = partial(torch.randn, trial["samples"], generator=generator, device=device, dtype=dtype)
    (heads, key_heads), (queries, keys) = trial["heads"], trial["tokens"]
    width, value_width = trial["widths"]
    q = noise(queries, heads, width).transpose(1, 2)
    k, v = (noise(keys, key_heads, size).transpose(1, 2) for size in (width, value_width))
    mask: Tensor | None = None
    if trial["mask"] is not None:
        mask = q.new_ones(1, 1, queries, keys, dtype=getattr(torch, trial["mask"]))
    return Attention(q, k, v, mask, trial["causal"])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
