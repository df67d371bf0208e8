"""Reads the code of a model's classes, and notices when any of it is replaced."""

import inspect
import types
from collections.abc import Collection, Iterable, Iterator

from torch import nn

from ..base.checksum import digest
from ..base.override import is_replaced
from ..base.packages import LIBRARIES, package_of
from ..base.watch import Watch
from ..guards.paths import path_of
from ..host import Host
from ..torchutil.values import describe, is_plain, mutable_parts


class Classes(Watch):
    """Watches the methods and class attributes of the module classes that it has read."""

    def __init__(self, host: Host | None = None) -> None:
        """Without a host, a patch by the host's own packages counts as somebody else's."""
        super().__init__()
        self._trusted = LIBRARIES | host.code.packages if host else LIBRARIES
        self._known: dict[type, tuple[str, str | None]] = {}
        self._words: dict[tuple[type, frozenset[str]], frozenset[str]] = {}
        self._methods: dict[type, frozenset[str]] = {}
        self._bases: set[type] = set()
        self._parts: list[object] = []

    def read(self, cls: type) -> tuple[str, str | None]:
        """A name that changes with the class's behaviour, and a problem if it was patched."""
        if cls not in self._known:
            texts, problem = [], None
            for base in (base for base in cls.__mro__ if base not in (nn.Module, object)):
                members = _members(base)
                if base not in self._bases:
                    self._begin_watching(base, members.values())
                for name, member in members.items():
                    texts.append(f"{name}={describe(member)}")
                    if self._is_foreign(base, member):
                        problem = f"other code replaced {base.__name__}.{name}"
            self._known[cls] = (f"{describe(cls)}#{digest(repr(texts))[:12]}", problem)
        return self._known[cls]

    def methods(self, cls: type) -> frozenset[str]:
        if cls not in self._methods:
            names = {name for base in cls.__mro__ for name in vars(base) if name[:2] != "__"}
            self._methods[cls] = frozenset(n for n in names if callable(getattr(cls, n, None)))
        return self._methods[cls]

    def is_overridden(self, module: nn.Module, excused: Collection[str] = ()) -> bool:
        """Whether other code has replaced a method on this one module."""
        names = vars(module).keys() & self.methods(type(module))
        return any(is_replaced(module, name) for name in names if name not in excused)

    def words(self, cls: type, above: frozenset[str]) -> frozenset[str]:
        """`above`, with the names and strings in its code. Others were put there from outside."""
        if (cls, above) not in self._words:
            bases = (base for base in cls.__mro__ if base not in (nn.Module, object))
            members = (_function_of(member) for base in bases for member in vars(base).values())
            functions = (inspect.unwrap(it) for it in members if type(it) is types.FunctionType)
            codes = (function.__code__ for function in functions if hasattr(function, "__code__"))
            self._words[cls, above] = above.union(*map(_words_in, codes))
        return self._words[cls, above]

    def _begin_watching(self, cls: type, members: Iterable[object]) -> None:
        self._bases.add(cls)
        self.add([vars(cls)])
        if path_of(cls) is None:  # of a class that can be imported, a trace guards what it reads
            for member in members:
                inside = member if is_plain(member) else getattr(member, "__dict__", None)
                self.add(parts := mutable_parts(inside))
                self._parts += parts

    def _is_foreign(self, cls: type, member: object) -> bool:
        if not isinstance(member, types.FunctionType):
            return False
        package = package_of(member.__globals__.get("__name__"))
        return package != package_of(cls.__module__) and package not in self._trusted

    def watch(self, kinds: Iterable[type]) -> Watch:
        """Over some of those that were read, which is quicker than over all."""
        bases = {base for kind in kinds for base in kind.__mro__ if base in self._bases}
        return Watch([*map(vars, bases), *self._parts])


def _members(cls: type) -> dict[str, object]:
    return {
        name: _function_of(member)
        for name, member in vars(cls).items()
        if not name.startswith("__") or name in ("__call__", "__getattr__")
    }


def _function_of(member: object) -> object:
    """Of a class method, a static method or a property. Any other member stands for itself."""
    return getattr(member, "__func__", getattr(member, "fget", member))


def _words_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _words_in(constant)
        else:
            parts = constant if isinstance(constant, tuple | frozenset) else (constant,)
            yield from (part for part in parts if isinstance(part, str))
