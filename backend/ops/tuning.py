"""Picks the fastest of several ways to do a thing. The store keeps the choice, and so the bits."""

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import torch

from ..base.errors import NoCode, is_out_of_memory
from ..store.store import Store
from ..torchutil import compare, environment
from ..torchutil.devices import stall

# A plan of cuDNN's takes 90 ms, and then saves a UNet about 1 ms a step. A long run gains more than
# that elsewhere. Short ones must add up to the plans' time and that of a second capture.
_LONG_RUN, _STEPS_IN_USE = 16, 200


class Question(NamedTuple):
    topic: str  # "attention" or "int8"
    device: torch.device
    shape: str  # a class of shapes, in words


class Candidate(NamedTuple):
    run: Callable[[], object]
    head_start: float = 0.0  # microseconds by which it may be slower and still win
    #: If set, it must give the first candidate's result to within this share.
    tolerance: float | None = None


class Answer(NamedTuple):
    choice: str
    microseconds: dict[str, float]


class Tuner:
    def __init__(self, store: Store) -> None:
        self._store = store
        #: Replaced, never changed in place, since any thread may read it.
        self.choices: dict[Question, str] = {}
        #: By shape: whether one product over several weights has the bits of one for each.
        self.same_bits: dict[Hashable, bool] = {}
        self._times: dict[Question, dict[str, float]] = {}
        self._steps: dict[Hashable, float] = {}  # planned so far, by size

    def known(self, question: Question, names: Collection[str]) -> str | None:
        """The choice among these, if it was ever measured on this kind of machine."""
        if question not in self.choices:
            choice = self._store.choice(_key(question))
            if choice is not None and choice in names:
                self.choices = {**self.choices, question: choice}
        return self.choices.get(question)

    def microseconds(self, question: Question) -> dict[str, float]:
        """The times behind a choice, as far as they are known."""
        if question not in self._times:
            key, records = _key(question), self._store.choice_records()
            stored = (it.get("microseconds") for _, it in records if it["question"] == key)
            found: object = next(stored, None)
            times = found.items() if isinstance(found, dict) else ()
            self._times[question] = {n: it for n, it in times if type(it) is float and it > 0}
        return self._times[question]

    def note(self, question: Question, answer: Answer) -> None:
        """It calls no driver, so any thread may. The first answer stays, and with it the bits."""
        if self.known(question, answer.microseconds) is None:
            with suppress(OSError):
                self._store.save_choice(_key(question), *answer)
            self._times[question] = answer.microseconds
            self.choices = {**self.choices, question: answer.choice}

    def is_in_use(self, device: torch.device, size: str, steps: float) -> bool:
        """Counts a run's steps. The store keeps a yes, so that a restart changes no bits."""
        if (before := self._steps.get((device, size), 0)) >= _STEPS_IN_USE:
            return True
        question = _key(Question("size", device, size))
        is_stored = self._store.choice(question) is not None
        in_use = is_stored or steps >= _LONG_RUN or before + steps >= _STEPS_IN_USE
        self._steps[device, size] = _STEPS_IN_USE if in_use else before + steps
        if in_use and not is_stored:
            with suppress(OSError):
                self._store.save_choice(question, "in use", {})
        return in_use

    def snapshot(self) -> dict[str, dict[str, str]]:
        topics: dict[str, dict[str, str]] = {"attention": {}, "int8": {}}
        for (topic, device, shape), choice in self.choices.items():
            topics[topic][f"{device}: {shape}"] = choice
        return topics


def _key(question: Question) -> dict[str, str]:
    return {**environment.machine(question.device), question.topic: question.shape}


def measure(candidates: Mapping[str, Candidate], repeats: int = 3) -> Answer:
    """Raises `NoCode` if a candidate's kernels are still on order."""
    first = next(iter(candidates.values()))
    times = {name: _microseconds(it, first, repeats) for name, it in candidates.items()}
    choice = min(times, key=lambda name: times[name] - candidates[name].head_start)
    return Answer(choice, {name: min(time, 1e9) for name, time in times.items()})


def _microseconds(candidate: Candidate, first: Candidate, repeats: int) -> float:
    """The quickest call. The choice is stored, so another process's turn must not count."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    try:
        if candidate.tolerance is None:
            candidate.run()
        else:
            compare.compare(candidate.run(), first.run(), candidate.tolerance)
        stall(milliseconds=2)
        marks[0].record()
        for mark in marks[1:]:
            candidate.run()
            mark.record()
    except Exception as error:  # such as a kernel that does not fit this card
        if isinstance(error, NoCode) or is_out_of_memory(error):  # which pass
            raise
        return float("inf")
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(marks)) * 1000
