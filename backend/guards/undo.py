"""Takes back what a trace wrote outside its block. A cache must not keep a trace's fake tensors."""

import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ..base.watch import Watch, views_of
from ..torchutil.values import cell_value, containers_in
from . import paths
from .paths import MISSING


class _Saved(NamedTuple):
    """Both functions take the names of the attributes that the code assigns."""

    path: str
    changed: Callable[[Collection[str]], object]
    restore: Callable[[Collection[str]], None]


class Undo:
    """Each `save` method notes something as it is now, with the path that names it to a user."""

    def __init__(self) -> None:
        self._saved: list[_Saved] = []

    def save_contents(self, collection: Any, path: str) -> None:
        content = list(collection.items() if isinstance(collection, dict) else collection)
        watch = Watch(views_of(collection))

        def restore(_: object) -> None:
            collection.clear()
            (collection.extend if isinstance(collection, list) else collection.update)(content)

        self._saved.append(_Saved(path, lambda _: watch.changed(), restore))

    def save_all(self, value: object, path: str) -> None:
        for collection in containers_in(value):
            self.save_contents(collection, path)

    def save_cells(self, function: types.FunctionType, path: str) -> None:
        saved = [(cell, cell_value(cell)) for cell in function.__closure__ or ()]

        def changed(_: object) -> list[tuple[types.CellType, object]]:
            return [(cell, value) for cell, value in saved if cell_value(cell) is not value]

        def restore(assigned: object) -> None:
            for cell, value in changed(assigned):
                cell.cell_contents = value

        self._saved.append(_Saved(path, changed, restore))

    def save_attributes(self, owner: object, path: str) -> None:
        """Only those that the code assigns are restored, since other threads may assign others."""

        def own(name: str) -> object:
            if hasattr(owner, "__dict__"):
                return vars(owner).get(name, MISSING)
            return getattr(owner, name, MISSING) if name in saved else MISSING

        def changed(assigned: Collection[str]) -> list[str]:
            return [name for name in assigned if own(name) is not saved.get(name, MISSING)]

        def restore(assigned: Collection[str]) -> None:
            kind: Any = type if isinstance(owner, type) else object
            for name in changed(assigned):
                if saved.get(name, MISSING) is MISSING:
                    kind.__delattr__(owner, name)
                else:
                    kind.__setattr__(owner, name, saved[name])

        saved: dict[str, object] = dict.fromkeys(paths.attribute_names(owner), MISSING)
        saved = {name: own(name) for name in saved}
        self._saved.append(_Saved(path, changed, restore))

    def is_needed(self, assigned: Collection[str]) -> bool:
        return any(item.changed(assigned) for item in self._saved)

    def forget(self) -> None:
        self._saved = []

    def roll_back(self, assigned: Collection[str]) -> list[str]:
        """Returns the paths of what had been written to."""
        saved, self._saved, written = self._saved, [], []
        for item in saved:
            if item.changed(assigned):
                item.restore(assigned)
                written.append(item.path)
        return written
