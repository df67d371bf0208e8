"""Finds the picture's tokens in a sequence. The rest are text, audio or references."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

_USUAL_PATCHES = (1, 2, 4)  # also the levels of a UNet


class Place(Enum):
    FIRST = auto()
    LAST = auto()
    UNKNOWN = auto()


class Layout(NamedTuple):
    counts: tuple[int, ...] = ()  # of the tokens that the picture may have, the largest first
    place: Place = Place.UNKNOWN

    def picture_in(self, tokens: int) -> range:
        """The positions that are the picture's wherever its unbroken run of tokens may lie."""
        count = next((count for count in self.counts if count <= tokens), 0)
        start = 0 if self.place is Place.FIRST else tokens - count
        return range(start, tokens if self.place is Place.LAST else count)


def token_counts(sizes: Sequence[int], patch: object) -> tuple[int, ...]:
    """For a latent of these (frames,) rows and columns. `patch` is whatever its model calls so."""
    if len(sizes) < 2:  # sound, or a shape
        return ()
    if isinstance(patch, list | tuple) and len(patch) > 1 and all(type(it) is int for it in patch):
        patches = [tuple(patch)]
    else:
        patches = [(side, side) for side in ((patch,) if type(patch) is int else _USUAL_PATCHES)]
    return tuple(
        math.prod(-(-size // side) for size, side in zip(sizes[::-1], (*it[::-1], 1), strict=False))
        for it in patches
    )
