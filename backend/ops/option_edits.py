"""Notices that a callout has changed a dictionary among its block's arguments, by whatever way.

Compiled code has such options built in. It can have asked for any name, or have counted them, and
no trace shows that. So only an option that it has as `Hidden` may change, to another such value.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..torchutil.arguments import Arguments, Deferred, Hidden

Table = dict[Any, Any]
_SWITCHES = bool, type(None)  # a host never hides these


class Edit(NamedTuple):
    place: int | str  # among the arguments
    before: Table
    after: Table

    def matters(self, prepared: Arguments) -> bool:
        return is_edited(self.after, self.before, lambda: _at(prepared, self.place))

    def inverse(self) -> "Edit":
        return Edit(self.place, self.after, self.before)

    def apply(self, arguments: Arguments) -> None:
        table = _at(arguments, self.place)
        for name in self.before.keys() - self.after.keys():
            table.pop(name, None)
        table.update({name: self.after[name] for name in _assigned(self.after, self.before)})


class Tables:
    """The dictionaries among some arguments, as they are now."""

    def __init__(self, arguments: Arguments | None, names: frozenset[str] | None = None) -> None:
        """With `names`, all others are left out."""
        args, kwargs = arguments or ((), {})
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        self._names = names
        self._seen = [(place, it, self._copy(it)) for place, it in given if type(it) is dict]

    def edits(self) -> Iterator[Edit]:
        for place, table, before in self._seen:
            after = self._copy(table)
            if len(after) != len(before) or _assigned(after, before):
                yield Edit(place, before, after)

    def _copy(self, table: Table) -> Table:
        if self._names is None:
            return table.copy()
        return {name: table[name] for name in self._names & table.keys()}


def is_edited(now: Table, before: Table, traced: Callable[[], Table]) -> bool:
    if now.keys() != before.keys():
        return True
    changed = _assigned(now, before)
    seen = traced() if changed else {}
    return any(
        type(hidden := seen.get(name)) is not Hidden
        or hidden.stand_in is not None
        or type(now[name]) in _SWITCHES
        or type(before[name]) in _SWITCHES
        for name in changed
    )


def _assigned(now: Table, before: Table) -> list[Any]:
    return [name for name, value in now.items() if name not in before or value is not before[name]]


def value_at(arguments: Any, steps: Sequence[int | str]) -> Any:
    for step in steps:
        arguments = arguments[step]
        arguments = arguments.make() if type(arguments) is Deferred else arguments
    return arguments


def _at(arguments: Arguments, place: int | str) -> Table:
    """Empty if a host has left it out."""
    with suppress(LookupError):
        found = value_at(arguments, (0 if isinstance(place, int) else 1, place))
        if type(found) is dict:
            return found
    return {}
