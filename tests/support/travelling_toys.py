"""Toy blocks that hold functions, or call libraries, which a worker must come by too."""

import einops

from .toys import Block

NOTES = []


def scaling(factor):
    return lambda x: x * factor


def shifted(x, by=1.0):
    return x + by


def three(_):
    return 3.0


class Applying(Block):
    def forward(self, x):
        return self.function(super().forward(x))


class Rearranging(Block):
    def forward(self, x):
        return super().forward(einops.rearrange(x, "b n c -> b n c").contiguous())


class Consulting(Block):
    def forward(self, x):
        return super().forward(x, 1.0 + len(NOTES))
