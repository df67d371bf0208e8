"""Other libraries' attention in 8 bits, where it is installed and faster than the exact one.

Such kernels overflow on some models' values. So each call is checked on the device, where a CUDA
graph can do it too, and whoever ran the model reads the count of failures afterwards.
"""

import functools
import importlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.errors import is_out_of_memory
from ...kernels.launch import power_of_two
from ...ops import tuning
from ...ops.attention_backends import CUDNN, FLASH, Attention, AttentionBackend, tokens_outermost
from ...ops.tuning import Candidate, Question, Tuner
from ...torchutil import attention_kernels, products

_EXACT = "exact"
_MOST_TIME = 0.9  # of the exact one's; a smaller gain is not worth a change in the picture
_TIMED_TOKENS, _TIMED_ROWS = 2**14, 2**17  # in one head, and in all: enough to fill any GPU
_CHECKED_QUERIES = 64
_TOLERANCE = 0.1  # rounding to 8 bits leaves a few hundredths


class Library(NamedTuple):
    attend: Callable[[Attention], Tensor]
    capturable: bool


@functools.cache
def installed() -> dict[str, Library]:
    found = {}
    with suppress(Exception):  # a build for another torch can fail in any way
        kitchen = importlib.import_module("comfy_kitchen").int8_attention
        found["comfy-kitchen"] = Library(lambda it: kitchen(*it[:3], scale=it.scale), True)
    with suppress(Exception):
        sage = importlib.import_module("sageattention").sageattn
        # Some of its releases launch on the default stream, whichever is being captured.
        found["SageAttention"] = Library(lambda it: sage(*it[:3], sm_scale=it.scale), False)
    return found


def can_be_timed(device: torch.device) -> bool:
    return device.type == "cuda" and bool(installed())


@functools.cache
def failures(device: torch.device) -> Tensor:
    """How many calls have failed their check. Graphs write to it, so it lasts."""
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.int64, device=device)


@dataclass(frozen=True)
class LowBitAttention(AttentionBackend):
    name: str
    capturable: bool = True
    time: float = 1.0  # as a share of the exact one's

    def run(self, call: Attention) -> Tensor:
        count = failures(call.q.device)
        try:
            result = tokens_outermost(installed()[self.name].attend(call))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            count += 1
            return _exact(call)
        some = slice(None, None, max(call.q.shape[2] // _CHECKED_QUERIES, 1) | 1)
        wanted = _exact(call._replace(q=call.q[:, :, some].contiguous())).float()
        is_near = (result[:, :, some] - wanted).norm() <= _TOLERANCE * wanted.norm()
        count += ~(is_near & result.sum(dtype=torch.float32).isfinite())
        return result


def _exact(call: Attention) -> Tensor:
    return FLASH.run(call) if call.q.is_cuda else attention_kernels.by_default(*call)


def fastest(tuner: Tuner, call: Attention) -> LowBitAttention | None:
    """It is timed once for each class of shapes, at once, so that one seed gives one picture."""
    _, _, tokens, width = call.q.shape
    tokens = min(power_of_two(tokens + 1) // 2, _TIMED_TOKENS)
    shape = f"{call.q.dtype}, heads of {width}, from {tokens} keys, by {' or '.join(installed())}"
    question = Question("attention", call.q.device, shape)
    if tuner.known(question, [_EXACT, *installed()]) is None and not products.is_capturing(call.q):
        tuner.note(question, _measure(call.q, tokens))
    if (choice := tuner.choices.get(question, _EXACT)) == _EXACT:
        return None
    times = tuner.microseconds(question)
    time = times[choice] / times[_EXACT] if {choice, _EXACT} <= times.keys() else _MOST_TIME
    return LowBitAttention(choice, installed()[choice].capturable, time)


def _measure(like: Tensor, tokens: int) -> tuning.Answer:
    """On noise, since the answer serves every model. One that is wrong there is never chosen."""
    shape = (3, 1, tokens, max(_TIMED_ROWS // tokens, 1), like.shape[3])
    generator = torch.Generator(like.device).manual_seed(0)
    noise = torch.randn(shape, generator=generator, device=like.device, dtype=like.dtype)
    call = Attention(*noise.transpose(2, 3))
    candidates = {it.name: Candidate(partial(it.run, call)) for it in (FLASH, CUDNN)}
    for name, library in installed().items():
        candidates[name] = Candidate(partial(library.attend, call), tolerance=_TOLERANCE)
    times = tuning.measure(candidates).microseconds
    exact = min(times.pop(FLASH.name), times.pop(CUDNN.name))
    best = min(times, key=times.__getitem__)
    choice = best if times[best] < _MOST_TIME * exact else _EXACT
    return tuning.Answer(choice, {_EXACT: exact, **times})
