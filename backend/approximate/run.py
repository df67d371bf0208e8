"""One sampling run at a level: where it stands, and which of its model calls are forecast."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from ..base.status import Status
from . import levels

_ROUNDING = 1e-4  # of a sigma, on its way through a sampler


class Approximation:
    def __init__(
        self, level: str, sigmas: Sequence[float], span: tuple[float, float], status: Status
    ) -> None:
        """`span` is the part of a whole denoising, from 0 to 1, that the sigmas cover."""
        self.level, self.steps, self.step = level, len(sigmas) - 1, 0
        self._sigmas, self._span, self._status = sigmas, span, status
        count = max(round(self.steps * levels.WORK[level]), 8 if self.steps < 20 else 0)
        self._computed = {round((self.steps - 1) * (n / (count - 1)) ** 1.3) for n in range(count)}
        self._sigma = sigmas[0]
        self._seen: Counter[Hashable] = Counter()
        self._histories: dict[Hashable, list[tuple[float, list[Tensor]]]] = {}

    @property
    def progress(self) -> float:
        """From 0 to 1 in the whole denoising, of which this run may be a part."""
        start, end = self._span
        return start + (end - start) * self.step / self.steps

    def begin_call(self, sigma: float) -> None:
        passed = sum(other >= sigma * (1 - _ROUNDING) for other in self._sigmas[1:-1])
        self.step, self._sigma = passed, sigma
        self._seen.clear()

    def denoised(
        self, key: Hashable, x: Tensor, compute: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        self._seen[key] += 1
        history = self._histories.setdefault((key, self._seen[key]), [])
        if self.steps <= 8 or self.step in self._computed or not history:
            results = compute()
            history[:] = [(self._sigma, [(x - it) / self._sigma for it in results])]
            return results
        self._status.count({"skipped_steps": 1})
        return [x - self._sigma * velocity for velocity in history[-1][1]]
