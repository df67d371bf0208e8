"""Notes which attributes traced code may ask a module for. All others stay out of its guards."""

import types

from torch import nn

from . import allowed
from .allowed import Use
from .bytecode import Line, lines_of
from .paths import EVERY

_REFLECTING = frozenset({"getattr", "hasattr", "vars", "dir"})


class Asked:
    """A name comes as "Class.name" where a method reads it from `self`, and otherwise alone.

    So a dropout's `inplace` does not make a setting of what a patch left under that name elsewhere.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()

    def by_line(self, frame: types.FrameType, line: Line) -> None:
        """It is about to run. Whoever follows it finds out whether it may read any attribute."""
        self._by_name(frame, line)
        held = (frame.f_locals.get(holder) for holder in line.name_holders)
        self.names.update(name for name in held if type(name) is str)

    def by_function(self, frame: types.FrameType, *, is_hosts: bool) -> None:
        """One whose lines are not followed begins. It reads only the modules that it is given.

        Where the host's own works out a name, that is one of its bookkeeping.
        """
        given = {type(value) for value in frame.f_locals.values()}
        if not (kinds := [kind for kind in given if issubclass(kind, nn.Module)]):
            return
        for line in lines_of(frame.f_code).values():
            self._by_name(frame, line)
            if not is_hosts and _may_read_any(line):
                self.names.update(f"{kind.__name__}.{EVERY}" for kind in kinds)

    def _by_name(self, frame: types.FrameType, line: Line) -> None:
        self.names |= line.of_others
        if line.of_self:
            kind = type(frame.f_locals.get(frame.f_code.co_varnames[0]))
            if issubclass(kind, nn.Module):
                self.names.update(f"{kind.__name__}.{name}" for name in line.of_self)


def _may_read_any(line: Line) -> bool:
    return bool(
        line.reflects
        or line.name_holders
        or any(chain[0] in _REFLECTING for chain in line.globals)
        or any(allowed.use_of_attribute(name) is Use.REFLECTS for name in line.attributes)
    )
