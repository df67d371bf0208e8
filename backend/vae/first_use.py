"""Before a coder is trusted: does it give eager's result, and is it any faster?

Both are asked of seeded noise. A flat image would not do, since its norms magnify rounding.
"""

import time
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from .. import checks
from ..errors import Unsupported
from ..store import Store
from .coder import Coder

Forward = Callable[[Tensor], Tensor]

_CHECKED_SIDE = 6  # latent pixels
_TIMED_SIDES = {"cuda": (16, 32, 64), "cpu": (8,)}  # larger images behave like the largest
_SLOWER = 1.1  # a tie goes to the path that needs less memory


def check(coder: Coder, decodes: bool, like: Tensor, fast: Forward, eager: Forward) -> None:
    """Raises `Unsupported` unless the results agree."""
    probe = _noise(coder, decodes, like, _CHECKED_SIDE)
    if not checks.compare(fast(probe), eager(probe)):
        raise Unsupported(f"its values overflow in {like.dtype}, so its kernels cannot be checked")


def timed_side(coder: Coder, decodes: bool, like: Tensor) -> int:
    """The side of the probe that stands for this input, in latent pixels."""
    area = like.shape[-2] * like.shape[-1] / (1 if decodes else coder.factor**2)
    sides = _TIMED_SIDES[like.device.type]
    return max((side for side in sides if side**2 <= area), default=sides[0])


def race(
    coder: Coder,
    decodes: bool,
    like: Tensor,
    paths: tuple[Forward, Forward],
    store: Store,
    question: dict[str, str],
) -> None:
    """Raises `Unsupported` if the second path, eager, is the faster.

    Only our wins are stored. A loss may be the fault of a busy machine, and must not last.
    """
    if store.choice(question) == "kernels":
        return
    probe = _noise(coder, decodes, like, timed_side(coder, decodes, like))
    ours, eager = (min(_seconds(path, probe) for _ in range(3)) for path in paths)
    if ours > _SLOWER * eager:
        raise Unsupported(f"it is faster as it is ({eager * 1e3:.0f} ms against {ours * 1e3:.0f})")
    with suppress(OSError):
        store.save_choice(question, "kernels", {"kernels": ours * 1e6, "eager": eager * 1e6})


def _noise(coder: Coder, decodes: bool, like: Tensor, side: int) -> Tensor:
    frames = []
    if coder.video:  # enough for a frame to depend on those before it
        frames = [1 if like.shape[2] == 1 else 3 if decodes else 9]
    side *= 1 if decodes else coder.factor
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1, coder.channels, *frames, side, side, generator=generator)
    return (noise if decodes else noise.tanh()).to(like.device, like.dtype)


def _seconds(path: Forward, probe: Tensor) -> float:
    started = time.perf_counter()
    path(probe).flatten()[0].item()  # waits for the device
    return time.perf_counter() - started
