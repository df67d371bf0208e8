"""Takes back what a trace wrote outside its block. A cache must not keep a trace's fake tensors."""

import types
from collections.abc import Callable, Collection
from typing import Any

from ..base.watch import Watch, views_of
from ..torchutil.values import cell_value, containers_in
from . import paths
from .paths import MISSING

#: Takes the names of the attributes that the code assigns. True if it had something to take back.
_Restore = Callable[[Collection[str]], bool]


class Undo:
    """Each `save` method notes something as it is now, with the path that names it to a user."""

    def __init__(self) -> None:
        self._restores: list[tuple[str, _Restore]] = []

    def save_contents(self, collection: Any, path: str) -> None:
        content = list(collection.items() if isinstance(collection, dict) else collection)
        watch = Watch(views_of(collection))

        def restore(_: object) -> bool:
            if changed := watch.changed():
                collection.clear()
                (collection.extend if isinstance(collection, list) else collection.update)(content)
            return changed

        self._restores.append((path, restore))

    def save_all(self, value: object, path: str) -> None:
        for collection in containers_in(value):
            self.save_contents(collection, path)

    def save_cells(self, function: types.FunctionType, path: str) -> None:
        saved = [(cell, cell_value(cell)) for cell in function.__closure__ or ()]

        def restore(_: object) -> bool:
            changed = [(cell, value) for cell, value in saved if cell_value(cell) is not value]
            for cell, value in changed:
                cell.cell_contents = value
            return bool(changed)

        self._restores.append((path, restore))

    def save_attributes(self, owner: object, path: str) -> None:
        """Only those that the code assigns are restored, since other threads may assign others."""

        def own(name: str) -> object:
            if hasattr(owner, "__dict__"):
                return vars(owner).get(name, MISSING)
            return getattr(owner, name, MISSING) if name in saved else MISSING

        def restore(assigned: Collection[str]) -> bool:
            changed = [name for name in assigned if own(name) is not saved.get(name, MISSING)]
            kind: Any = type if isinstance(owner, type) else object
            for name in changed:
                if saved.get(name, MISSING) is MISSING:
                    kind.__delattr__(owner, name)
                else:
                    kind.__setattr__(owner, name, saved[name])
            return bool(changed)

        saved: dict[str, object] = dict.fromkeys(paths.attribute_names(owner), MISSING)
        saved = {name: own(name) for name in saved}
        self._restores.append((path, restore))

    def roll_back(self, assigned: Collection[str]) -> list[str]:
        """Returns the paths of what had been written to."""
        restores, self._restores = self._restores, []
        return [path for path, restore in restores if restore(assigned)]
