"""Picks the fastest of several ways to do a thing. The store keeps the choice, and so the bits."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import torch

from ..base.errors import is_out_of_memory
from ..store.store import Store
from ..torchutil import compare, environment
from ..torchutil.devices import stall

_REPEATS = 3


class Question(NamedTuple):
    topic: str  # "attention" or "int8"
    device: torch.device
    shape: str  # a class of shapes, in words


class Candidate(NamedTuple):
    run: Callable[[], object]
    head_start: float = 0.0  # microseconds by which it may be slower and still win
    #: If set, it must give the first candidate's result to within this share.
    tolerance: float | None = None


class Tuner:
    def __init__(self, store: Store) -> None:
        self._store = store
        #: Replaced, never changed in place, since any thread may read it.
        self.choices: dict[Question, str] = {}
        #: By shape: whether one product over several weights has the bits of one for each.
        self.same_bits: dict[Hashable, bool] = {}

    def choose(
        self,
        question: Question,
        candidates: Mapping[str, Candidate],
        after_measuring: Callable[[str], None] = lambda _: None,
    ) -> str:
        """For a question that is not in `choices`. In a capture, the first candidate has to do."""
        first = next(iter(candidates))
        if torch.cuda.is_current_stream_capturing():
            return first
        key = {**environment.machine(question.device), question.topic: question.shape}
        choice = self._store.choice(key)
        if choice is None or choice not in candidates:
            times = {name: _microseconds(it, candidates[first]) for name, it in candidates.items()}
            choice = min(times, key=lambda name: times[name] - candidates[name].head_start)
            with suppress(OSError):
                self._store.save_choice(key, choice, {n: min(t, 1e9) for n, t in times.items()})
            after_measuring(choice)
        self.choices = {**self.choices, question: choice}
        return choice

    def snapshot(self) -> dict[str, dict[str, str]]:
        topics: dict[str, dict[str, str]] = {"attention": {}, "int8": {}}
        for (topic, device, shape), choice in self.choices.items():
            topics[topic][f"{device}: {shape}"] = choice
        return topics


def _microseconds(candidate: Candidate, first: Candidate) -> float:
    """The quickest call. The choice is stored, so another process's turn must not count."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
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
    except Exception as error:  # Triton has errors of its own for a kernel that does not fit
        if is_out_of_memory(error):  # which says nothing about the next time
            raise
        return float("inf")
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(marks)) * 1000
