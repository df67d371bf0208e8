"""What each column of a job file is for: it sets inputs, names the job, or is carried along."""

import difflib
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..graph.inputs import Group, Input, Inputs, plain

# Whoever writes one of these wants it to have an effect, even if the workflow has no such input.
_SETTINGS = (
    "prompt", "positive", "negative", "seed", "steps", "cfg", "guidance", "denoise", "sampler",
    "scheduler", "width", "height", "resolution", "batch", "frames", "fps", "checkpoint", "ckpt",
    "model", "lora", "strength", "vae", "image", "picture", "mask", "text",
)  # fmt: skip
_LIKENESS = 0.75  # one wrong letter in four


class Row(NamedTuple):
    line: int
    cells: Mapping[str, Any]  # without the empty ones
    problem: str | None = None


class Meaning(NamedTuple):
    targets: dict[Input, str]  # with the column that sets each
    name: str | None  # the column that names the job's files
    carried: list[str]


def is_note(column: str) -> bool:
    return column.lstrip().startswith("#")


class Columns:
    def __init__(
        self, inputs: Inputs, carried: Iterable[str] = (), say: Callable[[str], None] = print
    ) -> None:
        """`carried` are columns that set nothing, whatever they are called."""
        self.inputs, self.say = inputs, functools.cache(say)
        self._carried = set(map(plain, carried))
        #: What the user calls each input, by its id.
        self.titles: dict[str, str] = {}
        self._meanings: dict[tuple[str, ...], Meaning] = {}
        self._doubts = functools.cache(self._doubt)

    def is_known(self, column: str) -> bool:
        return plain(column) in ("name", *self._carried) or bool(self.inputs.called(column))

    def is_numeric(self, column: str) -> bool:
        return any(group[0].kind in ("INT", "FLOAT") for group in self.inputs.called(column))

    def find(self, name: str) -> Group:
        group = self.inputs.find(name)
        if self.inputs.is_unused(group):
            self.say(f"{name!r} has no effect, since node {group[0].node} leads to no output.")
        for target in group:
            self.titles.setdefault(target.id, name.strip())
        return group

    def meaning(self, columns: tuple[str, ...]) -> Meaning:
        """Raises `ValueError` for a column that fits several inputs, or is likely a mistake."""
        if (known := self._meanings.get(columns)) is None:
            known = self._meanings[columns] = self._meaning(columns)
        return known

    def _meaning(self, columns: tuple[str, ...]) -> Meaning:
        groups: dict[Group, str] = {}
        carried, names = [], [column for column in columns if plain(column) == "name"]
        for position, column in enumerate(columns):
            if column in columns[:position] or column in names[1:]:
                raise ValueError(f"there are two columns {column!r:.60}")
            if column in names:
                continue
            if plain(column) in self._carried:
                carried.append(column)
            elif self.inputs.called(column):
                if (other := groups.setdefault(group := self.find(column), column)) != column:
                    raise ValueError(f"{other!r} and {column!r} both set {group[0]}")
            elif doubt := self._doubts(column):
                raise ValueError(doubt)
            else:
                carried.append(column)
        # `12.seed` beside `seed` is for one of the samplers.
        widest_first = sorted(groups, key=len, reverse=True)
        targets = {target: groups[group] for group in widest_first for target in group}
        return Meaning(targets, next(iter(names), None), carried)

    def _doubt(self, column: str) -> str | None:
        """About a column that names no input."""
        words = re.findall(r"[^\W\d_]+", plain(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column[:200])))
        near = self.inputs.nearest(column, _LIKENESS)
        near = near or next(filter(None, (self.inputs.nearest(word, 1) for word in words)), None)
        is_setting = any(difflib.get_close_matches(word, _SETTINGS, 1, 0.85) for word in words)
        if near or is_setting or re.search(r"\w\.\w", column):
            advice = f" The nearest is {near}." if near else ""
            return (
                f"the workflow has no input {column!r:.60}.{advice} To copy that column into the "
                "results, name it with --carry. To ignore it, begin its name with #"
            )
        self.say(f"The column {column!r:.60} sets no input, and is copied into the results.")
        return None
