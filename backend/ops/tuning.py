"""Picks the fastest of several ways to do a thing. The store keeps the choice, and so the bits."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise

import torch

from ..base.errors import is_out_of_memory
from ..store.store import Store
from ..torchutil import compare
from ..torchutil.devices import stall


def stored(store: Store, question: dict[str, str], names: Sequence[str]) -> str | None:
    choice = store.choice(question)
    return choice if choice in names else None


def fastest(
    store: Store,
    question: dict[str, str],
    names: Sequence[str],
    run: Callable[[str], object],
    *,
    head_starts: Mapping[str, float],
    doubted: Sequence[str],
    tolerance: float | None = None,
) -> str:
    """For a question that the store has no answer to. Head starts are in microseconds.

    Each `doubted` way must also give the result of the first.
    """

    def check(name: str, result: object) -> None:
        if name in doubted:
            compare.compare(result, run(names[0]), tolerance)

    times = {name: _microseconds(partial(run, name), partial(check, name)) for name in names}
    choice = min(names, key=lambda name: times[name] - head_starts.get(name, 0))
    with suppress(OSError):
        store.save_choice(question, choice, {n: min(t, 1e9) for n, t in times.items()})
    return choice


def _microseconds(
    run: Callable[[], object], check: Callable[[object], None], repeats: int = 3
) -> float:
    """The quickest call. The choice is stored, so another process's turn must not count."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    try:
        check(run())
        stall(milliseconds=2)
        marks[0].record()
        for mark in marks[1:]:
            run()
            mark.record()
    except Exception as error:  # Triton has errors of its own for a kernel that does not fit
        if is_out_of_memory(error):  # which says nothing about the next time
            raise
        return float("inf")
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(marks)) * 1000
