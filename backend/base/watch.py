"""Notices, cheaply enough for every step, that something in a set of containers was replaced."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any


class Watch:
    def __init__(self, containers: Iterable[Any]) -> None:
        containers = list(containers)
        self._empty = [c for c in containers if not c]  # most are, and cost little this way
        self._views = [c.values() if hasattr(c, "values") else c for c in containers if c]
        self._seen = list(chain.from_iterable(self._views))

    def changed(self) -> bool:
        if any(self._empty) or sum(map(len, self._views)) != len(self._seen):
            return True
        return not all(map(operator.is_, chain.from_iterable(self._views), self._seen))


class AttributeWatch:
    """Notices a new value for the named attributes, and any new attribute that is not `ignored`.

    A module has some thirty attributes, and reading them all would cost as much as a small step.
    """

    def __init__(self, named: Mapping[Any, Sequence[str]], ignored: Callable[[str], bool]) -> None:
        self._ignored = ignored
        self._tables = [vars(owner) for owner in named]
        self._names = [set(table) for table in self._tables]
        self._lengths = list(map(len, self._tables))
        self._places = [vars(owner) for owner, names in named.items() for _ in names]
        self._keys = list(chain.from_iterable(named.values()))
        self._seen = list(map(dict.get, self._places, self._keys))

    def changed(self) -> bool:
        lengths = list(map(len, self._tables))
        if lengths != self._lengths:
            pairs = zip(self._tables, self._names, strict=True)
            if not all(self._ignored(name) for table, old in pairs for name in table.keys() ^ old):
                return True
            self._lengths = lengths
        return not all(map(operator.is_, map(dict.get, self._places, self._keys), self._seen))


def views_of(container: Any) -> list[Any]:
    """What a `Watch` needs to notice any change in it. Of a dictionary it looks at the values."""
    return [container, container.keys()] if isinstance(container, dict) else [container]


def containers_in(value: object) -> list[Any]:
    """The mutable containers of a value, nested ones included."""
    if not issubclass(type(value), dict | list | set | tuple):
        return []
    holder: Any = value
    items = holder.values() if isinstance(holder, dict) else holder
    nested = [inner for item in items for inner in containers_in(item)]
    return nested if isinstance(holder, tuple) else [holder, *nested]
