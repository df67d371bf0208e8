"""The source files and the state that some code was made from, and whether they still stand."""

import functools
import importlib
import inspect
import operator
import types
from collections.abc import Collection, Iterator, Mapping
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from ..base.checksum import digest
from ..base.watch import Watch, views_of
from ..torchutil.values import Insides
from . import paths
from .paths import MISSING, PARTS, PRESENT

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
    ) -> None:
        """`names` are those of the attributes that the code uses, of whatever object."""
        self.sources, self.reads, self.names = sources, reads, frozenset(names)
        self._roots = roots or {}
        self._probes: _Probes | None = None  # of the latest comparison
        self._change: str | None = None

    @classmethod
    def as_of_now(
        cls,
        sources: dict[str, str],
        read: Collection[str],
        names: Collection[str],
        roots: Mapping[str, object],
    ) -> "Provenance":
        made = cls(sources, dict.fromkeys(sorted(read), ""), names, roots)
        made.reads = dict(made._digests(probes := _Probes()))
        made._probes = probes.armed()
        return made

    def changed_source(self) -> str | None:
        for name, expected in self.sources.items():
            try:
                module = importlib.import_module(name)
            except ImportError:
                return f"{name} is gone"
            if file_digest(getattr(module, "__file__", None)) != expected:
                return f"the source of {name} changed"
        return None

    def changed_state(self) -> str | None:
        """Values are compared only when an object on the way to one has been replaced."""
        if self._probes is None or self._probes.changed():
            probes = _Probes()
            self._change = self._compare(probes)
            self._probes = probes.armed()
        return self._change

    def _compare(self, probes: "_Probes") -> str | None:
        changed = (path for path, now in self._digests(probes) if now != self.reads[path])
        return next((f"{paths.in_words(path)} changed" for path in changed), None)

    def _digests(self, probes: "_Probes") -> Iterator[tuple[str, str]]:
        seen: dict[int, tuple[str, object]] = {}
        for path in sorted(self.reads):
            value, steps = paths.parse(path, self._roots)
            if value is MISSING:
                probes.unsure = True  # the module may yet be imported
            for step in steps:
                if step == PRESENT:
                    probes.add_size(value)
                    value = tuple(paths.in_use(value, self.names))
                else:
                    value = probes.add_step(value, step)
            probes.add_parts(value)
            yield path, digest(paths.outline(value, path, seen))[:_DIGITS]


class Together(Provenance):
    """Several, with one look at what they have in common."""

    def __init__(self, members: Collection[Provenance]) -> None:
        super().__init__({}, {})
        self._members = members

    def _compare(self, probes: "_Probes") -> str | None:
        return next(filter(None, (member._compare(probes) for member in self._members)), None)


class Verdict(NamedTuple):
    """Whether a rewrite may stand for the host's code, for as long as that code is the same."""

    provenance: Provenance
    problem: str | None


class _Probes:
    """The places that a comparison went through, and what it found there."""

    def __init__(self) -> None:
        self.unsure = False
        self._known: set[tuple[int, str]] = set()
        self._owners: list[object] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._tables: list[Mapping[str, object]] = []  # that must not grow
        self._sizes: list[int] = []
        self._collections: list[object] = []
        self._watch = Watch([])

    def add_step(self, owner: Any, step: str) -> Any:
        """Returns where the step leads."""
        if isinstance(owner, types.ModuleType):
            if (home := paths.home_of_global(owner, step)) is not owner:
                self.add_size(owner)
            owner = home
        value = paths.take(owner, step)
        if step == PARTS or step.isdigit():
            self._add_own_parts(owner)
        elif value is MISSING and not paths.is_computed(owner, step):
            for holder in paths.holders(owner):
                self.add_size(holder)
        elif paths.is_asked_directly(owner, step) or _is_looked_up_plainly(owner, step, value):
            self._add_attribute(owner, step)
        elif self._is_new(owner, step):
            self._add_attribute(_Uncomputed(owner, step), "value")
        return value

    def add_size(self, owner: object) -> None:
        if hasattr(owner, "__dict__") and self._is_new(owner, PRESENT):
            self._tables.append(vars(owner))
            self._sizes.append(len(vars(owner)))

    def add_parts(self, value: object, seen: frozenset[int] = frozenset()) -> None:
        """As far as `outline` goes."""
        if isinstance(value, types.FunctionType):
            if not paths.is_library(value):
                self._add_attribute(value, "__code__")
        elif id(value) not in seen:
            self._add_own_parts(value)
            for part in paths.parts_of(value):
                self.add_parts(part, seen | {id(value)})

    def _add_own_parts(self, value: object) -> None:
        if isinstance(value, types.FunctionType):
            for owner, name in Insides.places(value):
                self._add_attribute(owner, name)
        elif isinstance(value, dict | list | set) and self._is_new(value, PARTS):
            self._collections += views_of(value)

    def _add_attribute(self, owner: object, name: str) -> None:
        if self._is_new(owner, name):
            self._owners.append(owner)
            self._names.append(name)
            self._values.append(getattr(owner, name, MISSING))

    def _is_new(self, owner: object, name: str) -> bool:
        new = (id(owner), name) not in self._known
        self._known.add((id(owner), name))
        return new

    def armed(self) -> "_Probes":
        self._watch, self._known = Watch(self._collections), set()
        return self

    def changed(self) -> bool:
        now = map(getattr, self._owners, self._names, repeat(MISSING))
        try:
            same = all(map(operator.is_, now, self._values))
        except ValueError:  # a closure's variable was deleted
            return True
        grown = self._sizes != list(map(len, self._tables))
        return not same or grown or self.unsure or bool(self._collections and self._watch.changed())


class _Uncomputed:
    """An attribute as it is stored, where `getattr` would make something of it."""

    def __init__(self, owner: object, name: str) -> None:
        self._name, self._tables = name, [vars(holder) for holder in paths.holders(owner)]
        self._owner = owner  # so that its id stays its own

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


@functools.cache
def file_digest(path: str | None) -> str:
    try:
        return digest(Path(path or "").read_bytes().replace(b"\r\n", b"\n"))
    except OSError:
        return "no source"
