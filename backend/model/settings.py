"""Guards the attributes of a block's modules that traced code reads, and ignores all others.

A setting is such an attribute, named "path:Class.name". `asked` is what a trace may have asked a
module for: "Class.name" if it could only be a module of that class, or else "name".
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from ..guards.paths import EVERY

_SHOWN = 60  # characters of a value


def is_asked(attribute: str, asked: Collection[str]) -> bool:
    """Of "Class.name"."""
    kind, _, name = attribute.partition(".")
    return any(word in asked for word in (attribute, name, EVERY, f"{kind}.{EVERY}"))


def misfit(built: Mapping[str, str], now: Mapping[str, str], asked: Collection[str]) -> str | None:
    """Why code that was traced with some settings does not serve others, if so.

    One that only one side has counts too, since the code may have asked whether it is there.
    """
    for setting in sorted({*built, *now}):
        attribute = setting.partition(":")[2]
        if built.get(setting) != now.get(setting) and is_asked(attribute, asked):
            before, after = (side.get(setting, "nothing") for side in (built, now))
            name = attribute.partition(".")[2]
            return f"built with {attribute}={before[:_SHOWN]}, this is {name}={after[:_SHOWN]}"
    return None


class Drift:
    """The settings that have changed since one plan was made, and that it has gone on without.

    That is right only while no code of the same outline reads them. New code may, so whoever hands
    out code first says what it reads, and then asks `matters`.
    """

    def __init__(self) -> None:
        #: Stands for the plan.
        self.token = object()
        self.is_in_the_way = False  # of something that needs all settings as they are
        self._asked: dict[str, Collection[str]] = {}
        self._ignored: defaultdict[str, set[str]] = defaultdict(set)
        self._cleared: list[int] = []  # the sizes of `_asked` when it last did not matter

    def follow(self, outline: str, asked: Collection[str]) -> None:
        """`asked` holds what any code of this outline reads, and grows with each new variant."""
        self._asked[outline] = asked

    def asked(self, outline: str) -> Collection[str]:
        return self._asked.get(outline, (EVERY,))

    def ignore(self, outline: str, attributes: Collection[str]) -> bool:
        """False if one of them may be read."""
        if any(is_asked(attribute, self.asked(outline)) for attribute in attributes):
            return False
        self._ignored[outline].update(attributes)
        return True

    def suspect(self, outline: str, asked: Collection[str]) -> None:
        """A trace has failed, perhaps for a value that is no longer the block's."""
        if any(is_asked(attribute, asked) for attribute in self._ignored.get(outline, ())):
            self.is_in_the_way = True

    def matters(self) -> bool:
        if self.is_in_the_way:
            return True
        if not self._ignored or (sizes := list(map(len, self._asked.values()))) == self._cleared:
            return False
        for outline, attributes in self._ignored.items():
            if any(is_asked(attribute, self._asked[outline]) for attribute in attributes):
                return True
        self._cleared = sizes
        return False
