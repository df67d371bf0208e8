"""Times a step, to tell whether launches take its time. Only then does a graph pay."""

import time
from collections.abc import Callable
from enum import Enum
from typing import Any

from .pacing import Pacer

_LONGEST_STEP = 0.5  # seconds; a replay cannot be cancelled
# A capture costs about three steps. It is made at once if steps are short or Python takes nearly
# all of their time. Otherwise a graph only closes the gaps between kernels and between steps, a
# few percent, so it waits for a shape that stays in use.
_SHORT_STEP = 0.05  # seconds
_LAUNCH_BOUND, _GPU_BOUND = 0.9, 0.1  # Python's share of the step's time


class Payoff(Enum):
    NOW = "it pays at once"
    LATER = "it pays once this shape has been in use for a while"
    NEVER = "the GPU is kept busy without it"
    UNKNOWN = "Python paused during the step"  # for a collection, most often


def judge(launching: float, total: float) -> Payoff:
    """From the seconds that Python spent on a step's launches, and those until it was ready."""
    launch_bound = launching >= _LAUNCH_BOUND * total
    if total > _LONGEST_STEP:
        return Payoff.UNKNOWN if launch_bound else Payoff.NEVER
    if launching < _GPU_BOUND * total:
        return Payoff.NEVER
    return Payoff.NOW if launch_bound or total <= _SHORT_STEP else Payoff.LATER


def timed(launch: Callable[[], Any], pacer: Pacer) -> tuple[Any, Payoff]:
    pacer.drain()
    waited, started = pacer.waited, time.perf_counter()
    result = launch()
    launching = time.perf_counter() - started - (pacer.waited - waited)
    pacer.drain()
    return result, judge(launching, time.perf_counter() - started)
