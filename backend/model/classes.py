"""Reads the code of a model's classes, and notices when any of it is replaced."""

import types
from collections.abc import Iterable

from torch import nn

from ..base.checksum import digest
from ..base.packages import LIBRARIES, package_of
from ..base.watch import Watch
from ..guards.paths import path_of
from ..host import Host
from ..torchutil.values import describe, is_plain, mutable_parts


class Classes:
    """The methods and class attributes of the module classes met so far."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._known: dict[type, tuple[str, str | None]] = {}
        self._bases: dict[type, None] = {}
        self._parts: list[object] = []
        self._watch = Watch([])

    def read(self, cls: type) -> tuple[str, str | None]:
        """A name that changes with the class's behaviour, and a problem if it was patched."""
        if cls not in self._known:
            texts, problem = [], None
            for base in cls.__mro__:
                if base in (nn.Module, object):
                    continue
                self._bases[base] = None
                is_local = path_of(base) is None  # of other classes, a trace guards what it reads
                for name, member in vars(base).items():
                    if name.startswith("__") and name not in ("__call__", "__getattr__"):
                        continue
                    member = getattr(member, "__func__", getattr(member, "fget", member))
                    texts.append(f"{name}={describe(member)}")
                    if is_local:
                        inside = member if is_plain(member) else getattr(member, "__dict__", None)
                        self._parts += mutable_parts(inside)
                    if self._is_foreign(base, member):
                        problem = f"other code replaced {base.__name__}.{name}"
            self._known[cls] = (f"{describe(cls)}#{digest(repr(texts))[:12]}", problem)
            self._watch = Watch([*map(vars, self._bases), *self._parts])
        return self._known[cls]

    def _is_foreign(self, cls: type, member: object) -> bool:
        if not isinstance(member, types.FunctionType):
            return False
        package = package_of(member.__globals__.get("__name__"))
        own = package == package_of(cls.__module__)
        return not (own or package in LIBRARIES or package in self._host.code.packages)

    def watch(self, kinds: Iterable[type]) -> Watch:
        """Over some of those that were read, which is quicker than over all."""
        bases = {base for kind in kinds for base in kind.__mro__ if base in self._bases}
        return Watch([*map(vars, bases), *self._parts])

    def changed(self) -> bool:
        return self._watch.changed()
