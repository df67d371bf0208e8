"""Before a network is trusted: does it give eager's result, and is it any faster?

Both are asked of seeded noise. A flat image would not do, since its norms magnify rounding.
"""

import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.errors import NoCode, Unsupported
from ..base.options import SAME_BITS
from ..guards.recorder import Recorder
from ..store.store import Store
from ..torchutil import compare, environment
from .network import Network

Forward = Callable[[Tensor], Tensor]

_CHECKED_SIDE = 6  # latent pixels
_SEEDS = 6  # for a second look, since magnified rounding varies much from probe to probe
# Up to 64, launches can take longer than the work. Larger images behave like the largest.
_TIMED_SIDES = {"cuda": (16, 32, 64, 96, 128), "cpu": (8,)}
_MOST_ROUNDS = 3  # of a race. The first is for cuDNN's plans, and a win ends it
_SLOWER = 1.1  # a tie goes to the path that needs less memory
# A loss counts on a probe that has this share of the input, or takes this many times its launches.
_FAIR_SHARE, _MOSTLY_WORK = 1 / 4, 2
_ALLOWANCE = 2.0  # times eager's own error
# What mixes weights with features and wants them of one type. None writes to an argument, so
# the host's moving and patching of weights is left alone.
_WIDENED = {torch.conv2d, torch.conv3d, torch.cudnn_convolution, F.linear, F.group_norm}


class Undecided(NoCode):
    """Eager won on a small probe whose time was all launches, which says nothing of the input."""


@dataclass(frozen=True)
class Checks:
    """For inputs that are `like` one. A check that fails raises `Unsupported`."""

    network: Network
    decodes: bool
    like: Tensor
    fast: Callable[..., Tensor]  # it can be given a `recorder`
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

    @property
    def probe(self) -> Tensor:
        return self._noise(_CHECKED_SIDE)

    def require_own_code(self, recorder: Recorder) -> None:
        recorder.call(self.eager, self.probe)

    def require_same_result(self, recorder: Recorder) -> None:
        probe = self.probe
        ours = self.fast(probe, recorder=recorder)
        eager = self.eager(probe).to(ours.device)  # some hosts decode into RAM
        try:
            known = compare.compare(ours, eager)
        except compare.Mismatch:
            alike = (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
            probes = (self._noise(_CHECKED_SIDE, seed) for seed in range(_SEEDS))
            if alike and is_only_rounding(self.fast, self.eager, probes):
                return
            raise
        if not known:
            raise Unsupported(f"it overflows in {probe.dtype}, so its kernels cannot be checked")

    def needs_race(self, store: Store, structure_key: str) -> bool:
        # The workers of a batch do not race: one that lost would give other bits than the rest.
        return SAME_BITS not in os.environ and not store.choice(self._question(structure_key))

    def side_within(self, most: float) -> int:
        """Of the largest timed probe with at most so many elements, or else of the smallest."""
        sides = _TIMED_SIDES[self.like.device.type]
        fitting = (s for s in sides if s <= self.side and math.prod(self._shape(s)) <= most)
        return max(fitting, default=sides[0])

    def require_faster(self, store: Store, structure_key: str, side: int) -> None:
        """Only our wins are stored. A loss may be due to a busy machine, and must not last."""
        probe, ours, eager = self._noise(side), math.inf, math.inf
        for rounds in range(_MOST_ROUNDS):
            ours = min(ours, _seconds(self.fast, probe))
            eager = min(eager, _seconds(self.eager, probe))
            if rounds and ours <= _SLOWER * eager:
                with suppress(OSError):
                    times = {"kernels": ours * 1e6, "eager": eager * 1e6}
                    store.save_choice(self._question(structure_key), "kernels", times)
                return
        is_small = probe.numel() < _FAIR_SHARE * self.like[0].numel()
        if is_small and ours < _MOSTLY_WORK * _seconds(self.fast, self.probe):
            raise Undecided("its probe was too small")
        raise Unsupported(f"it is faster as it is ({eager * 1e3:.0f} ms against {ours * 1e3:.0f})")

    def _question(self, structure_key: str) -> dict[str, str]:
        about = f"{structure_key[:16]}, {self.kind}, side {self.side}"
        return {**environment.machine(self.like.device), "vae": about}

    @property
    def _has_frames(self) -> bool:
        return self.like.ndim == 5 and self.like.shape[2] > 1

    @property
    def _unit(self) -> int:
        return 1 if self.decodes else self.network.factor

    def _shape(self, side: int) -> list[int]:
        # Enough frames for each to depend on those before it.
        frames = [1 + 2 * self.network.frame_group * self._has_frames] * (self.like.ndim - 4)
        return [1, self.network.channels, *frames, *[side * self._unit] * 2]

    def _noise(self, side: int, seed: int = 0) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(self._shape(side), generator=generator, device="cpu")
        return (noise if self.decodes else noise.tanh()).to(self.like.device, self.like.dtype)


def _seconds(path: Forward, probe: Tensor) -> float:
    started = time.perf_counter()
    path(probe).flatten()[0].item()  # waits for the device
    return time.perf_counter() - started


def is_only_rounding(fast: Forward, eager: Forward, probes: Iterable[Tensor]) -> bool:
    """Whether `fast` is about as near to the exact result as `eager` is.

    The trained SDXL encoder has values of 400,000 that its last block cancels. In bf16, eager's own
    result for a small image is then up to a third off, so no fixed tolerance would do.
    """
    ours, theirs = [], []
    for probe in probes:
        wanted = in_fp64(eager, probe).to(probe.device)
        ours.append((fast(probe) - wanted).abs().flatten())
        theirs.append((eager(probe).to(probe.device) - wanted).abs().flatten())
    # Magnified rounding sits in few pixels. The median finds a small fault in all the others.
    return all(
        measure(torch.cat(ours)) <= _ALLOWANCE * measure(torch.cat(theirs)) < torch.inf
        for measure in (torch.linalg.vector_norm, torch.median)
    )


def in_fp64(eager: Forward, x: Tensor) -> Tensor:
    """A GPU's fp32 convolutions round as fp16 does. The weights stay as they are."""
    with _Widening():
        return eager(x.double())


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _WIDENED:
            args, kwargs = map(_wide, args), {name: _wide(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _wide(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) else value
