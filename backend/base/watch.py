"""Notices, cheaply enough for every step, that an object was replaced where it is kept."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from itertools import chain, repeat
from operator import is_
from types import CellType, FunctionType
from typing import Any

_END, _ABSENT = object(), object()


class Watch:
    """Compares identities with those that it saw when a place was added, and never values."""

    def __init__(self, containers: Iterable[Any] = ()) -> None:
        self._empty: list[Any] = []  # most containers are, and cost little this way
        # Both end in a mark, so that another length shows as another object.
        self._views: list[Any] = [[_END]]
        self._contents: list[object] = [_END]
        self._owners: list[object] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._tables: list[Sized] = []
        self._sizes: list[int] = []
        self.add(containers)

    def add(self, containers: Iterable[Any]) -> None:
        """Of a mapping it watches the values, and of a function all that can be assigned in it."""
        for container in containers:
            if not container:
                self._empty.append(container)
            elif type(container) is FunctionType:
                for name in ("__code__", "__defaults__", "__kwdefaults__"):
                    self.add_attribute(container, name)
                for cell in container.__closure__ or ():
                    if cell != CellType():
                        self.add_attribute(cell, "cell_contents")
            else:
                view = container.values() if hasattr(container, "values") else container
                # An item could go from the end of one list to the start of the next.
                for part in (view, [_END]) if isinstance(view, list | set) else (view,):
                    self._views.insert(-1, part)
                    self._contents[-1:-1] = part

    def add_attribute(self, owner: object, name: str) -> None:
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(getattr(owner, name, _ABSENT))

    def add_size(self, table: Sized) -> None:
        self._tables.append(table)
        self._sizes.append(len(table))

    def changed(self) -> bool:
        if any(self._empty) or (self._tables and list(map(len, self._tables)) != self._sizes):
            return True
        contents = chain.from_iterable(self._views) if len(self._views) > 1 else ()
        if contents and not all(map(is_, contents, self._contents)):
            return True
        if not self._owners:
            return False
        values = map(getattr, self._owners, self._names, repeat(_ABSENT))
        try:
            return not all(map(is_, values, self._values))
        except ValueError:  # a closure's variable was deleted
            return True


class AttributeWatch:
    """Notices a new value for the named attributes, and any new attribute that is not `ignored`.

    A module has some thirty attributes, and reading them all would cost as much as a small step.
    """

    def __init__(self, named: Mapping[Any, Sequence[str]], ignored: Callable[[str], bool]) -> None:
        self._ignored = ignored
        self._tables = [vars(owner) for owner in named]
        self._names = [set(table) for table in self._tables]
        self._outline = self._sizes_and_last_names()
        self._places = [vars(owner) for owner, names in named.items() for _ in names]
        self._keys = list(chain.from_iterable(named.values()))
        self._seen = list(map(dict.get, self._places, self._keys))

    def changed(self) -> bool:
        outline = self._sizes_and_last_names()
        if outline != self._outline:
            pairs = zip(self._tables, self._names, strict=True)
            if not all(self._ignored(name) for table, old in pairs for name in table.keys() ^ old):
                return True
            self._outline = outline
        return not all(map(is_, map(dict.get, self._places, self._keys), self._seen))

    def _sizes_and_last_names(self) -> object:
        """A new attribute comes last, so it shows even if an ignored one has gone meanwhile."""
        lasts = map(next, map(reversed, self._tables), repeat(None))
        return list(map(len, self._tables)), list(lasts)


def views_of(container: Any) -> list[Any]:
    """What a `Watch` needs to notice any change in it, a renamed key included."""
    return [container, container.keys()] if isinstance(container, dict) else [container]
