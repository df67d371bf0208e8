"""Puts a function in place of a method on one object: for a `with` block, or until removed."""

import inspect
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()
_switching = threading.Lock()


class Substitute:
    """What we put among an object's attributes. A copy or a pickle of that object is plain."""

    #: What other code had put there, which is then the original.
    foreign: Any = None
    _name: str
    _owner: Any

    def __reduce__(self) -> tuple[Any, ...]:
        if self.foreign is not None:
            return operator.getitem, ((self.foreign,), 0)
        return getattr, (self._owner, self._name)  # the copy has no attributes yet at that point


class Override(Substitute):
    """Inside one `with`, `handler(original, args, kwargs)` answers this thread's calls.

    Other threads get the original. An override covers those before it, unless it is `innermost`.
    It steps aside while its handler runs, so that the guards see the object unaltered. What other
    code puts in its place meanwhile stays.
    """

    def __init__(
        self, owner: object, name: str, handler: Callable[..., Any], *, innermost: bool = False
    ) -> None:
        self._owner, self._name, self._innermost = owner, name, innermost
        self._attributes = vars(owner)
        self._handler: Callable[..., Any] | None = handler  # None once it has ended
        self._awaited: int | None = None  # the thread, while that is not inside the handler

    def __enter__(self) -> None:
        if self._handler is None:  # other code may have wrapped it, and it would wrap that
            raise RuntimeError("an override cannot be entered a second time")
        self._awaited = threading.get_ident()
        with _switching:
            above, below = None, self._attributes.get(self._name, _ABSENT)
            while self._innermost and type(below) is Override and below._handler:
                above, below = below, below._below
            self._below: Any = below
            if below is not _ABSENT:
                self.foreign = _foreign(self._owner, self._name, below)
            if above is None:
                self.__wrapped__: Any = getattr(self._owner, self._name)
                self._attributes[self._name] = self
            else:
                self.__wrapped__ = above.__wrapped__
                above._below = above.__wrapped__ = self

    def __exit__(self, *_: object) -> None:
        self._handler = self._awaited = None
        self._step_aside()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        thread, handler = self._awaited, self._handler
        if handler is None or thread != threading.get_ident():
            return self.__wrapped__(*args, **kwargs)
        self._awaited = None
        self._step_aside()
        try:
            return handler(self.__wrapped__, args, kwargs)
        finally:
            self._awaited = thread
            with _switching:
                if self._attributes.get(self._name, _ABSENT) is self._covered():
                    self._attributes[self._name] = self

    def _step_aside(self) -> None:
        with _switching:
            if self._attributes.get(self._name) is not self:
                return
            if (covered := self._covered()) is _ABSENT:
                del self._attributes[self._name]
            else:
                self._attributes[self._name] = covered

    def _covered(self) -> object:
        """Overrides that ended while they were covered only pass calls on, and go with this one."""
        below = self._below
        while type(below) is Override and below._handler is None:
            below = below._below
        return below


@contextmanager
def together(overrides: Iterable[Override]) -> Iterator[None]:
    """For the hundreds in a step, where an `ExitStack` would take as long as they do."""
    entered = []
    try:
        for override in overrides:
            override.__enter__()
            entered.append(override)
        yield
    finally:
        for override in entered:
            override.__exit__()


class StandIn(Substitute):
    """Takes a method's place on one module until `remove`. It does not keep the module alive.

    `handler(module, original, args, kwargs)` answers the calls of all threads.
    """

    def __init__(
        self,
        module: object,
        name: str,
        handler: Callable[..., Any],
        inside: tuple[object, str] | None = None,
    ) -> None:
        """`inside` is the object and the attribute where hooks keep the method, if any do."""
        self._module, self._name = weakref.ref(module), name
        self.handler: Callable[..., Any] | None = handler
        # Accelerate's hooks move weights and then call this attribute, so we go inside them.
        old = f"_old_{name}"
        holder, place = inside or (module, old if old in vars(module) else name)
        self.foreign = _foreign(module, name, vars(holder).get(place))
        self.__signature__ = inspect.signature(_bound(module, name))
        vars(holder)[place] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError(f"the module whose {self._name} this was has been deleted")
        original = self.foreign or _bound(module, self._name)
        if self.handler is None:
            return original(*args, **kwargs)
        return self.handler(module, original, args, kwargs)

    def remove(self, *holders: object) -> None:
        """Also from the `holders`. Where other code has wrapped it, it stays to pass calls on."""
        self.handler, module = None, self._module()
        for holder in () if module is None else (module, *holders):
            attributes = vars(holder)
            for place in [place for place, value in attributes.items() if value is self]:
                if holder is module and place == self._name and self.foreign is None:
                    del attributes[place]
                else:
                    attributes[place] = self.foreign or _bound(module, self._name)

    @property
    def _owner(self) -> object:
        return self._module()


def is_replaced(owner: object, name: str) -> bool:
    """Whether other code has put something in the place of this method, on this one object."""
    return _foreign(owner, name, vars(owner).get(name)) is not None


def _foreign(owner: object, name: str, found: object) -> object:
    """Undoing a patch tends to leave the original behind as a bound method."""
    if isinstance(found, Override):
        return found.foreign
    is_own = found is None or (hasattr(type(owner), name) and found == _bound(owner, name))
    return None if is_own else found


def _bound(module: object, name: str) -> Any:
    return getattr(type(module), name).__get__(module)
