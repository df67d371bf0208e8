import random

import pytest

from warmstart.approximate.attention.layout import Layout, Place, token_counts


@pytest.mark.parametrize(
    ("sizes", "patch", "counts"),
    [
        ((21, 90, 160), (1, 2, 2), (75600,)),
        ((21, 90, 160), [2, 2, 2], (39600,)),
        ((1, 127, 128), 2, (4096,)),
        ((128, 128), (2, 2), (4096,)),
        ((256, 256), None, (65536, 16384, 4096)),
        ((256, 256), "large", (65536, 16384, 4096)),
        ((30000,), 1, ()),
    ],
)
def test_tokens_are_counted_from_the_latent(sizes, patch, counts):
    assert token_counts(sizes, patch) == counts


def test_only_the_pictures_tokens_are_taken_for_it_wherever_it_lies():
    generator = random.Random(0)
    for _ in range(300):
        before, count, after = (generator.choice([0, generator.randrange(1, 99)]) for _ in range(3))
        real = range(before, before + count)
        places = [Place.UNKNOWN, *[Place.FIRST] * (not before), *[Place.LAST] * (not after)]
        for place in places:
            found = Layout((count,), place).picture_in(before + count + after)
            assert set(found) <= set(real)
            assert len(found) == max(count - (before + after) * (place is Place.UNKNOWN), 0)


def test_a_shorter_sequence_than_any_picture_is_something_else():
    assert not any(Layout((900, 400), place).picture_in(399) for place in Place)
    assert Layout((900, 400)).picture_in(410) == range(10, 400)
