"""Before a coder is trusted: does it give eager's result, and is it any faster?

Both are asked of seeded noise. A flat image would not do, since its norms magnify rounding.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.errors import Unsupported
from ..base.options import SAME_BITS
from ..guards.recorder import Recorder
from ..store.store import Store
from ..torchutil import compare, environment
from . import rounding
from .coder import Coder
from .rounding import Forward

_CHECKED_SIDE = 6  # latent pixels
_SEEDS = 6  # for a second look, since magnified rounding varies much from probe to probe
# Up to 64, launches can take longer than the work. Larger images behave like the largest.
_TIMED_SIDES = {"cuda": (16, 32, 64, 96, 128), "cpu": (8,)}
_SLOWER = 1.1  # a tie goes to the path that needs less memory


@dataclass(frozen=True)
class Trial:
    """For inputs that are `like` one. Both questions raise `Unsupported` if the answer is no."""

    coder: Coder
    decodes: bool
    like: Tensor
    fast: Forward
    eager: Forward

    @property
    def kind(self) -> str:
        return f"{self.like.dtype}, {'frames' if self._has_frames else 'still'}"

    @property
    def side(self) -> int:
        """Of the timed probe that stands for this size, in latent pixels."""
        area = self.like.shape[-2] * self.like.shape[-1] / self._unit**2
        sides = _TIMED_SIDES[self.like.device.type]
        return max((side for side in sides if side**2 <= area), default=sides[0])

    def check(self, recorder: Recorder) -> None:
        probe = self._noise(_CHECKED_SIDE)
        eager, ours = (recorder.call(path, probe) for path in (self.eager, self.fast))
        try:
            known = compare.compare(ours, eager)
        except compare.Mismatch:
            alike = (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
            probes = (self._noise(_CHECKED_SIDE, seed) for seed in range(_SEEDS))
            if alike and rounding.explains(self.fast, self.eager, probes):
                return
            raise
        if not known:
            raise Unsupported(f"it overflows in {probe.dtype}, so its kernels cannot be checked")

    def race(self, store: Store, structure_key: str) -> None:
        """Only our wins are stored. A loss may be due to a busy machine, and must not last."""
        about = f"{structure_key[:16]}, {self.kind}, side {self.side}"
        question = {**environment.machine(self.like.device), "vae": about}
        # The workers of a batch do not race: one that lost would give other bits than the rest.
        if SAME_BITS in os.environ or store.choice(question) == "kernels":
            return
        probe = self._noise(self.side)
        ours, eager = (
            min(_seconds(path, probe) for _ in range(3)) for path in (self.fast, self.eager)
        )
        if ours > _SLOWER * eager:
            times = f"{eager * 1e3:.0f} ms against {ours * 1e3:.0f}"
            raise Unsupported(f"it is faster as it is ({times})")
        with suppress(OSError):
            store.save_choice(question, "kernels", {"kernels": ours * 1e6, "eager": eager * 1e6})

    @property
    def _has_frames(self) -> bool:
        return self.coder.video and self.like.shape[2] > 1

    @property
    def _unit(self) -> int:
        return 1 if self.decodes else self.coder.factor

    def _noise(self, side: int, seed: int = 0) -> Tensor:
        # Enough frames for each to depend on those before it.
        count = (3 if self.decodes else 9) if self._has_frames else 1
        sizes = [count] * self.coder.video + [side * self._unit] * 2
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(1, self.coder.channels, *sizes, generator=generator, device="cpu")
        return (noise if self.decodes else noise.tanh()).to(self.like.device, self.like.dtype)


def _seconds(path: Forward, probe: Tensor) -> float:
    started = time.perf_counter()
    path(probe).flatten()[0].item()  # waits for the device
    return time.perf_counter() - started
