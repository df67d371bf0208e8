"""The cost of a level is known from the number of steps."""

from itertools import accumulate, pairwise

import pytest

from warmstart.approximate.levels import LEVELS, WORK
from warmstart.approximate.schedule import computed_steps, shares


@pytest.mark.parametrize("level", LEVELS)
def test_a_level_leaves_its_share_of_a_long_run(level):
    for steps in range(20, 201):
        assert abs(len(computed_steps(level, steps)) - WORK[level] * steps) <= 0.5


@pytest.mark.parametrize("span", [(0, 1), (0, 0.5), (0.5, 0.5), (0.99, 0.01)])
@pytest.mark.parametrize("level", LEVELS)
def test_every_schedule_is_sound(level, span):
    for steps in range(1, 120):
        computed = computed_steps(level, steps, *span)
        assert all(a < b for a, b in pairwise(computed))
        assert computed[:2] == [0, 1][:steps] and computed[-1] == steps - 1
        assert (len(computed) == steps) == (steps <= 8)
        sums = accumulate(shares(computed))
        assert [step for step, total in enumerate(sums) if total.denominator == 1] == computed


def test_few_steps_keep_seven_unless_they_are_a_part_of_a_longer_run():
    assert [len(computed_steps(level, 12)) for level in LEVELS] == [9, 7, 7]
    assert [len(computed_steps(level, 10, 0.5, 0.5)) for level in LEVELS] == [8, 5, 4]
