"""One sampling run at a level: where it stands, and which of its model calls are forecast."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from itertools import groupby, pairwise

import torch
from torch import Tensor

from ..base.status import Status
from . import schedule
from .history import DEPTH, History, Moment
from .response import NoiseResponse

#: Histories beyond this wait in RAM. Latents so large have steps that take far longer than a copy.
MOST_VRAM = 128 * 2**20
_LEEWAY = 0.25  # of a step: samplers and other nodes nudge the sigmas of the schedule
_TRUST_WITH_NOISE = 0.25  # in a trend, if the sampler adds noise: most of the trend is then chance
_LEAST_PART = 0.01  # of a denoising; sigmas may lie outside the model's own range
_RESTART = 2.5  # steps; a sampler that goes back further has added noise to begin again


class Approximation:
    """A host tells it of each of the sampler's calls, and asks it for the denoised pictures."""

    def __init__(
        self, level: str, noises: Sequence[float], span: tuple[float, float], status: Status
    ) -> None:
        """`noises` has the share of noise in the latent before each step, and after the last.

        `span` is the part of a whole denoising, from 0 to 1, that those steps cover.
        """
        self._noises = [noise for noise, _ in groupby(noises)]
        self.level, self.steps, self.step = level, len(self._noises) - 1, 0
        self.calls = self.skipped = self.history_bytes = 0
        #: What else the user is to hear about this run.
        self.notes: list[str] = []
        #: Why no step is forecast, if none is.
        self.obstacle = _obstacle(self._noises)
        self._start, self._status = min(span[0], 1 - _LEAST_PART), status
        self._part = max(span[1] - self._start, _LEAST_PART)
        self._computed = schedule.computed_steps(level, self.steps, self._start, self._part)
        self._shares = schedule.shares(self._computed)
        self._credit, self._position = Fraction(0), 0.0
        self._origin = 1, 0.0  # the call and the position at which the sampler last began
        self._now: Moment | None = None
        self._is_due, self._is_counted = True, False
        self._histories: dict[Hashable, History] = {}
        self._first_latents: list[Tensor] = []  # until they have shown what the sampler does
        self._adds_noise: bool | None = None
        self._response: NoiseResponse | None = None
        self._asked: Counter[Hashable] = Counter()  # in this call
        self._effect: Tensor | None = None  # of added noise, in this call

    @property
    def progress(self) -> float:
        """From 0 to 1 in the whole denoising, of which this run may be a part."""
        return self._start + self._part * self.step / max(self.steps, 1)

    @property
    def can_forecast(self) -> bool:
        """Whether this call is forecast, if it asks for the same branches as the one before."""
        ready = [history.has_trend for history in self._histories.values()]
        return not self._is_due and bool(ready) and all(ready)

    def begin_call(self, noise: float) -> None:
        before, position = self._position, self._position_of(noise)
        self._position, self.step = position, min(int(position + _LEEWAY), self.steps - 1)
        self.calls += 1
        if self.obstacle:
            return
        used = {(key, n) for key, count in self._asked.items() for n in range(count)}
        if position < before - _RESTART:
            used, self._credit, self._origin = set(), Fraction(0), (self.calls, position)
        self._histories = {key: it for key, it in self._histories.items() if key in used}
        self._asked, self._effect = Counter(), None
        self._credit += self._shares[self.step]
        self._is_due, self._is_counted = self._credit >= 1 or self.step == self.steps - 1, False
        self._credit %= 1
        calls, steps = self.calls - self._origin[0], position - self._origin[1]
        calls_a_step = max(round(calls / max(steps, 1)), 1)
        weight = self._weight_until(self.step + 1) / calls_a_step
        ahead = self._weight_until(next((n for n in self._computed if n > self.step), self.steps))
        length = self._part / self.steps
        self._now = Moment(position * length, min(noise, 1), weight, ahead, _LEEWAY * length, 1)

    def insist(self) -> None:
        """This call is computed, whatever the schedule says."""
        self._is_due = True

    def denoised(
        self, branches: Sequence[Hashable], x: Tensor, compute: Callable[[], Sequence[Tensor]]
    ) -> list[Tensor]:
        """For the latent `x`, one for each branch. A branch's key changes when its prompt does.

        One that is asked for again in the same call, as guidance with a perturbed model does, has
        a second history. The key None is a branch that the call leaves out, whose result is zeros.
        """
        if (now := self._now) is None:
            return list(compute())
        self._watch_for_noise(x)
        now = now._replace(trust=_TRUST_WITH_NOISE if self._adds_noise else 1)
        is_first = not self._asked
        histories = [None if it is None else self._history((it, x.shape), x) for it in branches]
        in_use = [*filter(None, histories)]
        response = self._response_of(in_use, x) if is_first and in_use else None
        if not self._is_due and in_use and all(it.has_trend for it in in_use):
            if not self._is_counted:
                self.skipped, self._is_counted = self.skipped + 1, True
                self._status.count({"skipped_steps": 1})
            if response is not None and self._adds_noise:
                self._effect = response.effect(x, now.noise)
            effect = self._effect_of_noise(x)
            return [it.forecast(now, x, effect) if it else torch.zeros_like(x) for it in histories]
        computed = list(zip(histories, compute(), strict=True))
        if response is not None:
            effect = response.learn(x, now.noise, next(it for history, it in computed if history))
            self._effect = effect if self._adds_noise else None
        effect = self._effect_of_noise(x)
        results = [history.correct(now, it, effect) if history else it for history, it in computed]
        held = sum(it.bytes for it in (*self._histories.values(), self._response) if it)
        self.history_bytes = max(self.history_bytes, held)
        return results

    def forget(self) -> None:
        """Lets go of the histories."""
        self._histories, self._first_latents, self._now = {}, [], None
        self._response = self._effect = None

    def report(self) -> str:
        """Tells the status how the run went, and returns it in words."""
        names = ("level", "steps", "calls", "skipped", "history_bytes")
        self._status.approximation = {name: getattr(self, name) for name in names}
        if self.skipped:
            what = "steps" if self.calls == self.steps else "model calls"
            outcome = f"Forecast {self.skipped} of {self.calls} {what}"
        else:
            reason = self.obstacle or "the sampler or another node calls the model in its own way"
            self._status.say_once(f"no step is skipped: {reason}.")
            outcome = f"No step skipped: {reason}"
        return ". ".join([outcome, *self.notes])

    def _history(self, key: Hashable, x: Tensor) -> History:
        numbered = key, self._asked[key]
        self._asked[key] += 1
        if numbered not in self._histories:
            needed = (len(self._histories) + 1) * (DEPTH + 1) * x.numel() * torch.float32.itemsize
            device = x.device if needed <= MOST_VRAM else torch.device("cpu")
            self._histories[numbered] = History(device)
        return self._histories[numbered]

    def _response_of(self, histories: list[History], x: Tensor) -> NoiseResponse | None:
        """It learns from the first step on, since only the third shows whether it is needed."""
        if self._adds_noise is False or not NoiseResponse.suits(x):
            self._response = None
        elif self._response is None or self._response.histories != histories:
            self._response = NoiseResponse(histories)
        return self._response

    def _effect_of_noise(self, x: Tensor) -> Tensor | None:
        """A call's first request works it out, and guidance that asks again gets the same."""
        return self._effect if self._effect is not None and self._effect.shape == x.shape else None

    def _watch_for_noise(self, x: Tensor) -> None:
        """Without added noise, a latent's second step goes nearly the way of its first."""
        latents = self._first_latents
        is_next = len(latents) <= self.step and all(it.shape == x.shape for it in latents)
        if self._adds_noise is None and is_next:
            latents.append(x.to("cpu", torch.float32, copy=True))
            if len(latents) == 3:
                first, second = (torch.flatten(b - a) for a, b in pairwise(latents))
                goes_on = torch.cosine_similarity(first, second, dim=0) > 0.3
                self._adds_noise, self._first_latents = not goes_on, []

    def _weight_until(self, step: int) -> float:
        end = self._noises[step]
        return 1 / end - 1 / self._noises[self.step] if end > 0 else math.inf

    def _position_of(self, noise: float) -> float:
        """In steps. A sampler's second call within a step lies between two of the schedule's."""
        for step, (start, end) in enumerate(pairwise(self._noises)):
            if noise > end or noise == start:
                return step + min(max((start - noise) / (start - end), 0), 1)
        return self.steps


def _obstacle(noises: Sequence[float]) -> str | None:
    if len(noises) - 1 <= schedule.SHORT_RUN:
        return f"a run of {schedule.SHORT_RUN} steps or fewer needs them all"
    if not all(start > end >= 0 for start, end in pairwise(noises)):
        return "the sigmas do not fall from each step to the next"
    return None
