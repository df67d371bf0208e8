"""The source files and the state that some code was made from, and whether they still stand."""

import importlib
import inspect
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..base.checksum import digest
from ..base.watch import Watch, views_of
from ..torchutil.environment import source_digest
from . import paths
from .paths import EVERY, MISSING, PARTS, PRESENT

_DIGITS = 32
_SAME_ON_A_CLASS = (
    *(types.FunctionType, property, staticmethod),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType),
)


class Provenance:
    """`sources` has a digest for each module, and `reads` one for the value at each path.

    Values themselves are not kept, since these tables are stored and shared.
    """

    def __init__(
        self,
        sources: dict[str, str],
        reads: dict[str, str],
        names: Collection[str] = (),
        roots: Mapping[str, object] | None = None,
        asked: Collection[str] = (EVERY,),
    ) -> None:
        """`names` are those of the attributes that the code uses, of whatever object.

        `asked` are those that it may ask a module for, as "name" or as "Class.name".
        """
        self.sources, self.reads, self.names = sources, reads, frozenset(names)
        self.asked = frozenset(asked)
        self._roots = roots or {}
        self._watch: _PathWatch | None = None  # over what the latest comparison went through
        self._change: str | None = None

    @classmethod
    def as_of_now(
        cls,
        sources: dict[str, str],
        read: Collection[str],
        names: Collection[str],
        roots: Mapping[str, object],
        asked: Collection[str] = (EVERY,),
    ) -> "Provenance":
        made = cls(sources, dict.fromkeys(sorted(read), ""), names, roots, asked)
        made._watch = _PathWatch()
        made.reads = dict(made._digests(made._watch))
        return made

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Provenance":
        names, asked = fields.get("attributes", ()), fields.get("asked", [EVERY])
        return cls(fields["sources"], fields["globals"], [*map(str, names)], {}, [*map(str, asked)])

    def fields(self) -> dict[str, Any]:
        """Its part of a manifest."""
        return {
            "sources": self.sources,
            "globals": self.reads,
            "attributes": sorted(self.names),
            "asked": sorted(self.asked),
        }

    def changed_source(self) -> str | None:
        for name, expected in self.sources.items():
            try:
                module = importlib.import_module(name)
            except ImportError:
                return f"{name} is gone"
            if source_digest(getattr(module, "__file__", None)) != expected:
                return f"the source of {name} changed"
        return None

    def changed_state(self) -> str | None:
        """Values are compared only when an object on the way to one has been replaced."""
        if self._watch is None or self._watch.changed():
            watch = _PathWatch()
            self._change = self._compare(watch)
            self._watch = watch
        return self._change

    def _compare(self, watch: "_PathWatch") -> str | None:
        changed = (path for path, now in self._digests(watch) if now != self.reads[path])
        return next((f"{paths.in_words(path)} changed" for path in changed), None)

    def _digests(self, watch: "_PathWatch") -> Iterator[tuple[str, str]]:
        seen: dict[int, tuple[str, object]] = {}
        for path in sorted(self.reads):
            value, steps = paths.parse(path, self._roots)
            if value is MISSING:  # the module may yet be imported
                watch.add_stored([sys.modules], path.rpartition(":")[0])
            for step in steps:
                if step == PRESENT:
                    watch.add_growth(value)
                    value = tuple(paths.in_use(value, self.names))
                else:
                    value = watch.follow(value, step)
            watch.add_parts(value)
            yield path, digest(paths.outline(value, path, seen))[:_DIGITS]


class Verdict(NamedTuple):
    """Whether a rewrite may stand for the host's code, for as long as that code is the same."""

    provenance: Provenance
    problem: str | None


class _PathWatch(Watch):
    """Watches each place that some paths lead through, once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, str], object] = {}  # it keeps each owner, and so its id
        super().__init__()

    def follow(self, owner: Any, step: str) -> Any:
        """Returns where the step leads."""
        if isinstance(owner, types.ModuleType):
            if (home := paths.home_of_global(owner, step)) is not owner:
                self.add_growth(owner)  # a new global would hide the built-in
            owner = home
        value, is_asked = paths.take(owner, step), paths.is_asked_directly(owner, step)
        # A library's object can make up an attribute that is in none of its tables.
        is_computed = is_asked and type(owner) is not types.ModuleType
        if step == PARTS or step.isdigit():
            self._add_container(owner)
        elif value is MISSING and not is_computed:
            for holder in paths.holders(owner):
                self.add_growth(holder)
        elif is_asked or _is_looked_up_plainly(owner, step, value):
            self.add_attribute(owner, step)
        elif self._is_new(owner, step):
            self.add_stored([vars(holder) for holder in paths.holders(owner)], step)
        return value

    def add_attribute(self, owner: object, name: str) -> None:
        if self._is_new(owner, name):
            super().add_attribute(owner, name)

    def add_stored(self, tables: Sequence[Mapping[str, object]], name: str) -> None:
        self.add_attribute(_Stored(tables, name), "value")

    def add_growth(self, owner: object) -> None:
        if hasattr(owner, "__dict__") and self._is_new(owner, PRESENT):
            self.add_size(vars(owner))

    def add_parts(self, value: object, seen: frozenset[int] = frozenset()) -> None:
        """As far as `outline` goes."""
        if isinstance(value, types.FunctionType):
            if not paths.is_library(value):
                self.add_attribute(value, "__code__")
        elif id(value) not in seen:
            self._add_container(value)
            for part in paths.parts_of(value):
                self.add_parts(part, seen | {id(value)})

    def _add_container(self, value: object) -> None:
        if isinstance(value, dict | list | set | types.FunctionType) and self._is_new(value, PARTS):
            self.add(views_of(value))

    def _is_new(self, owner: object, name: str) -> bool:
        is_new = (id(owner), name) not in self._known
        self._known[id(owner), name] = owner
        return is_new


class _Stored:
    """An attribute as the first of some tables has it, where `getattr` would compute with it."""

    def __init__(self, tables: Sequence[Mapping[str, object]], name: str) -> None:
        self._tables, self._name = tables, name

    @property
    def value(self) -> object:
        for table in self._tables:
            if self._name in table:
                return table[self._name]
        return MISSING


def _is_looked_up_plainly(owner: object, name: str, value: object) -> bool:
    """Whether `getattr` gives the same object each time, without running anybody's code."""
    if isinstance(owner, type) and isinstance(value, _SAME_ON_A_CLASS):
        return True
    if isinstance(inspect.getattr_static(owner, name, None), types.MemberDescriptorType):
        return True
    computed = inspect.isfunction(type(owner).__getattribute__)
    return not computed and not hasattr(type(value), "__get__")
