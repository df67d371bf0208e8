"""Forecasts what a model makes of the noise that a sampler has added since it was last called.

No trend can know that noise, but the latent shows it. A denoiser answers it much as a filter does:
it keeps a blurred share, and more where the picture is still changing. The filter is fitted to the
last such answer, for each channel of each picture alone.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from .history import History

_RIDGE = 0.05  # of each pattern's own size, since they are much alike
_LEAST_SHARE, _TINY = 1e-4, 1e-12
_MOST_VALUES = 2**23  # in a latent. For a moment, a fit takes the memory of about twenty


class NoiseResponse:
    """It follows the first CFG branch, for all. Guidance would magnify a difference among them."""

    def __init__(self, histories: list[History]) -> None:
        self.histories = histories
        self._latent: Tensor | None = None  # of the last computed call
        self._signal = 0.0  # over the noise, in that latent
        self._fit: tuple[Tensor, Tensor] | None = None  # the weights, and the size of that answer

    @staticmethod
    def suits(x: Tensor) -> bool:
        """It needs channels and two sides, which tokens and packed streams do not show."""
        return x.ndim > 3 and x.numel() <= _MOST_VALUES

    @property
    def bytes(self) -> int:
        return 0 if self._latent is None else self._latent.nbytes

    def effect(self, x: Tensor, noise: float) -> Tensor | None:
        """How the last computed picture would change for `x`, whose share of noise is given."""
        return None if self._fit is None else self._effect(self._patterns(x, noise), x, noise)

    def _effect(self, patterns: Tensor, x: Tensor, noise: float) -> Tensor | None:
        if self._fit is None:
            return None
        (weights, most), new = self._fit, patterns[:, :, 0].view(x.shape)
        effect = (weights * patterns).sum(2).view(x.shape)
        # A fit to steps that added next to no noise would magnify that of later ones.
        effect *= (most / (_mean(effect * effect) + _TINY)).clamp(max=1).sqrt()
        # With less noise than an ancestral sampler adds, `new` is mostly the picture's own drift.
        ancestral = 1 - (self._signal / _signal_over(noise)) ** 2
        return effect * (_mean(new * new) / max(ancestral, _TINY)).clamp(max=1)

    def learn(self, x: Tensor, noise: float, picture: Tensor) -> Tensor | None:
        """From the picture that was computed for `x`, before its history gets it.

        It returns the `effect` that it would have forecast.
        """
        picture, first, effect = picture.float(), self.histories[0], None
        if self._latent is not None:
            patterns = self._patterns(x, noise)
            effect = self._effect(patterns, x, noise)
            change = picture - first.pictures[-1].to(x.device)
            # No matrix product, which under autocast would overflow.
            rows = *patterns.split(1, 2), change.flatten(2)[:, :, None]
            means = torch.stack([(patterns * it).mean(3) for it in rows], 3).cpu().double()
            system, wanted = means[..., :-1], means[..., -1:]
            system.diagonal(dim1=2, dim2=3).mul_(1 + _RIDGE).add_(_TINY)
            weights = torch.linalg.solve_ex(system, wanted)[0].float().to(x.device)
            self._fit = weights, _mean(change * change)
        self._latent = x.to(first.device, torch.float32, copy=True)
        self._signal = _signal_over(noise)
        return effect

    def _patterns(self, x: Tensor, noise: float) -> Tensor:
        """The first is the new noise itself."""
        new = self._new_noise(x, noise)
        *earlier, last = (it.to(new.device) for it in self.histories[0].pictures[-2:])
        busy = _unit(_blurred((last - earlier[0]).abs(), 3)) if earlier else torch.ones_like(last)
        plain = new, _blurred(new, 3), _blurred(_blurred(new, 5), 7)
        weighted = busy * busy * new, busy * _blurred(busy * new, 5)
        return torch.stack([it.flatten(2) for it in (*plain, *weighted)], 2)

    def _new_noise(self, x: Tensor, noise: float) -> Tensor:
        """What no mix of the last latent and pictures explains, in units of all the noise."""
        assert self._latent is not None
        pictures = [it.pictures[-1].to(x.device) for it in self.histories if it.pictures]
        rest = [*pictures, self._latent.to(x.device), _unit(x.float())]  # hosts scale theirs apart
        while len(rest) > 1:
            rest = [_without(it, rest[0]) for it in rest[1:]]
        return rest[0] * (1 + _signal_over(noise) ** 2 * _mean(pictures[0] ** 2)).sqrt()


def _signal_over(noise: float) -> float:
    return max(1 - noise, _LEAST_SHARE) / max(noise, _LEAST_SHARE)


def _mean(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdim=True)


def _unit(x: Tensor) -> Tensor:
    return x * (_mean(x * x) + _TINY).rsqrt()


def _without(x: Tensor, part: Tensor) -> Tensor:
    return x - part * (_mean(x * part) / (_mean(part * part) + _TINY))


def _blurred(x: Tensor, side: int) -> Tensor:
    return avg_pool2d(x.reshape(-1, 1, *x.shape[-2:]), side, 1, side // 2).reshape(x.shape)
