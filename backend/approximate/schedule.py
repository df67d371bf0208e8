"""Which steps of a run are computed. It depends on the level and the steps, not on the picture."""

from fractions import Fraction
from itertools import accumulate, pairwise

from .levels import WORK

#: A run of this many steps or fewer skips none. Its model is distilled, and each step is a leap.
SHORT_RUN = 8
#: Steps that are always computed in a whole denoising, and in any part of one.
_FEWEST, _FEWEST_IN_A_PART = 7, 4
#: The gaps are longest in the middle. An early error changes the composition, and a late one stays.
_RISE, _FALL = 0.6, 0.5


def computed_steps(level: str, steps: int, start: float = 0, part: float = 1) -> list[int]:
    """The first two and the last are among them. `start` and `part` are shares of a denoising."""
    if steps <= SHORT_RUN:
        return list(range(steps))
    count = max(round(steps * WORK[level]), round(_FEWEST * part), _FEWEST_IN_A_PART)
    gaps, skipped = count - 2, steps - count
    middles = [start + part * (n + 0.5) / gaps for n in range(gaps)]
    ends = [0, *accumulate(u**_RISE * (1 - u) ** _FALL for u in middles)]
    return [0, *(1 + n + round(skipped * end / ends[-1]) for n, end in enumerate(ends))]


def shares(computed: list[int]) -> list[Fraction]:
    """For each step, the share of its model calls to compute.

    Summed call by call, they reach a whole number at each computed step. A sampler that calls
    twice a step so gets twice as many calls, evenly spread.
    """
    return [Fraction(1, b - a) for a, b in pairwise([-1, *computed]) for _ in range(a, b)]
