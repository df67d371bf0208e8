"""Forecasts a model's denoised picture from its last few, and makes up for the error afterwards.

The denoised picture is forecast, not the model's own output: it changes slowly whatever the model
predicts, and holds none of the noise that an ancestral sampler adds.

With noise as the share t of a latent, a sampler sums denoised pictures, each weighted by the growth
of 1/t in its step. Once a gap has a computed picture at both ends, interpolation tells far better
than the forecasts did what that sum should have been. The difference is a debt, which the next
results pay. So an error lasts for one gap, and not for the rest of the run.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: The computed pictures that a forecast uses. With the debt, a history holds one tensor more.
DEPTH = 3
_TREND = 0.3  # how long a trend lasts, as a share of a whole denoising
_DETAIL = 0.5  # how far a latent's values stray from what their surroundings suggest


class Moment(NamedTuple):
    """Where a call of the model stands."""

    place: float  # from 0 to 1 in the whole denoising
    noise: float  # the share of it in the latent
    weight: float  # of this call in the sampler's sum; infinite in a step that ends without noise
    weight_ahead: float  # of all calls from this one until the next computed step
    nearness: float  # two places that are closer are one
    trust: float  # in the trend, from 0 to 1


class History:
    """Of one CFG branch. Each value is forecast alone, so pictures, frames and sound never mix."""

    def __init__(self, device: torch.device) -> None:
        self.device = device  # where its tensors wait
        self._places: list[float] = []
        self.pictures: list[Tensor] = []  # the last that were computed
        self._gap: list[Moment] = []  # the forecasts since the last computed call
        self._debt: Tensor | None = None

    @property
    def has_trend(self) -> bool:
        return len(self.pictures) > 1

    @property
    def bytes(self) -> int:
        return sum(it.nbytes for it in (*self.pictures, self._debt) if it is not None)

    def forecast(self, now: Moment, x: Tensor, effect: Tensor | None) -> Tensor:
        """`effect` is that of the noise which the sampler has added since the last picture."""
        self._gap.append(now)
        picture = _mix(self.pictures, self._forecast_weights(now), x.device)
        return self._with_payment(now, picture if effect is None else picture + effect).to(x.dtype)

    def correct(self, now: Moment, computed: Tensor, effect: Tensor | None) -> Tensor:
        """Learns from a computed picture, and returns what the sampler is to get for it."""
        picture, old = computed.to(torch.float32, copy=True), self._places
        kept = [n for n, place in enumerate(old) if abs(place - now.place) > now.nearness]
        if self._gap:  # its forecasts have had their share of the effect
            self._add_debt(kept, now.place, picture if effect is None else picture - effect)
        if self._debt is not None:
            # The model saw a latent that was off by the debt, and passed a part of that on.
            picture.add_(self._debt.to(picture.device), alpha=now.noise * _gain(now.noise))
        kept = kept[1 - DEPTH :]
        self._places = [*(old[n] for n in kept), now.place]
        self.pictures = [*(self.pictures[n] for n in kept), picture.to(self.device, copy=True)]
        return self._with_payment(now, picture).to(computed.dtype)

    def _forecast_weights(self, now: Moment) -> Tensor:
        weights = now.trust * _weights(self._places, [now.place])[0]
        weights[-1] += 1 - now.trust
        return weights

    def _add_debt(self, kept: list[int], place: float, picture: Tensor) -> None:
        places = [it.place for it in self._gap]
        shares = _vector([it.weight for it in self._gap])
        given = torch.stack([*map(self._forecast_weights, self._gap)])
        owed = torch.cat([-shares @ given, _vector([0])])
        owed[[*kept, -1]] += shares @ _weights([*(self._places[n] for n in kept), place], places)
        debt = _mix([*self.pictures, picture], owed, picture.device).to(self.device)
        self._debt, self._gap = debt if self._debt is None else debt.add_(self._debt), []

    def _with_payment(self, now: Moment, picture: Tensor) -> Tensor:
        """It is spread up to the next computed step. A multistep sampler would magnify a spike."""
        if self._debt is not None and math.isfinite(now.weight_ahead):
            picture.add_(self._debt.to(picture.device), alpha=1 / now.weight_ahead)
            self._debt.mul_(1 - now.weight / now.weight_ahead)
        return picture


def _weights(known: Sequence[float], wanted: Sequence[float]) -> Tensor:
    """A row for each wanted place: the best linear estimate of a curve whose slope wanders.

    Between the known places that is a spline. Beyond them it follows the trend and levels off,
    where a polynomial would run away. It is kriging, for an integrated Ornstein-Uhlenbeck process.
    """
    count = len(known)
    distance = (_vector([*known, *wanted])[:, None] - _vector(known)).abs() / _TREND
    rows = torch.nn.functional.pad(distance + torch.exp(-distance), (0, 1), value=1)
    system = torch.cat([rows[:count], _vector([1] * count + [0])[None]])  # the weights sum to 1
    return torch.linalg.solve(system, rows[count:].T).T[:, :count]


def _gain(noise: float) -> float:
    """How much of a change in the latent reaches the denoised picture, by Wiener's formula."""
    signal = (1 - noise) * _DETAIL
    return signal * _DETAIL / (signal**2 + noise**2)


def _mix(pictures: Sequence[Tensor], weights: Tensor, device: torch.device) -> Tensor:
    total = torch.zeros_like(pictures[0], device=device)
    for picture, weight in zip(pictures, weights.tolist(), strict=True):
        total.add_(picture.to(device), alpha=weight)
    return total


def _vector(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")
