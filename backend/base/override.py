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
    foreign: Any
    _name: str

    def __reduce__(self) -> tuple[Any, ...]:
        if self.foreign is not None:
            return operator.getitem, ((self.foreign,), 0)
        return getattr, (self._owner(), self._name)  # the copy has no attributes yet at that point

    def _owner(self) -> object:
        raise NotImplementedError


class Override:
    """`handler(original, args, kwargs)` answers this thread's calls. Others get the original.

    Of a thread's overrides for one method the latest is called first, unless it is `innermost`.
    """

    def __init__(
        self, owner: object, name: str, handler: Callable[..., Any], *, innermost: bool = False
    ) -> None:
        self._owner, self._name, self._innermost = owner, name, innermost
        self.handler = handler
        self.awaited: int | None = None  # the thread, while that is not inside the handler

    def __enter__(self) -> None:
        with _switching:
            found = vars(self._owner).get(self._name)
            switch = found if isinstance(found, _Switch) else _Switch(self._owner, self._name)
            others = switch.overrides
            switch.overrides = [*others, self] if self._innermost else [self, *others]
            self._switch, self.awaited = switch, threading.get_ident()
            switch.settle()

    def __exit__(self, *_: object) -> None:
        with _switching:
            switch, self.awaited = self._switch, None
            switch.overrides = [other for other in switch.overrides if other is not self]
            switch.settle()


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


class _Switch(Substitute):
    """All overrides of one method. With only one, its handler sees the object unaltered."""

    def __init__(self, owner: object, name: str) -> None:
        self.overrides: list[Override] = []  # replaced, never changed, since calls take no lock
        self._object, self._name, self.__wrapped__ = owner, name, getattr(owner, name)
        self._attributes = vars(owner)
        self._shadowed = self._attributes.get(name, _ABSENT)
        self.foreign = None if self._shadowed is _ABSENT else _foreign(owner, name, self._shadowed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        thread, overrides = threading.get_ident(), self.overrides
        for override in overrides:
            if override.awaited == thread:
                break
        else:
            return self.__wrapped__(*args, **kwargs)
        with _switching:
            override.awaited = None
            self.settle()
        try:
            return override.handler(self if len(overrides) > 1 else self.__wrapped__, args, kwargs)
        finally:
            with _switching:
                override.awaited = thread
                self.settle()

    def settle(self) -> None:
        """It is in place while a call is awaited. What other code has put there meanwhile stays."""
        attributes = self._attributes
        present = attributes.get(self._name, _ABSENT)
        for override in self.overrides:
            if override.awaited is not None:
                if present is self._shadowed:
                    attributes[self._name] = self
                return
        if present is self and self._shadowed is _ABSENT:
            del attributes[self._name]
        elif present is self:
            attributes[self._name] = self._shadowed

    def _owner(self) -> object:
        return self._object


class StandIn(Substitute):
    """Takes a method's place on one module until `remove`. It does not keep the module alive.

    `handler(module, original, args, kwargs)` answers the calls of all threads.
    """

    def __init__(self, module: object, name: str, handler: Callable[..., Any]) -> None:
        self._module, self._name = weakref.ref(module), name
        self.handler: Callable[..., Any] | None = handler
        # Accelerate's hooks move weights and then call this attribute, so we go inside them.
        place = f"_old_{name}" if f"_old_{name}" in vars(module) else name
        self.foreign = _foreign(module, name, vars(module).get(place))
        self.__signature__ = inspect.signature(_bound(module, name))
        vars(module)[place] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError(f"the module whose {self._name} this was has been deleted")
        original = self.foreign or _bound(module, self._name)
        if self.handler is None:
            return original(*args, **kwargs)
        return self.handler(module, original, args, kwargs)

    def remove(self) -> None:
        """Where other code has wrapped it meanwhile, it stays, and passes calls on."""
        self.handler, module = None, self._module()
        for place, value in list(vars(module).items()) if module is not None else ():
            if value is self:
                vars(module)[place] = self.foreign or _bound(module, self._name)
                if place == self._name and self.foreign is None:
                    del vars(module)[place]

    def _owner(self) -> object:
        return self._module()


def is_replaced(owner: object, name: str) -> bool:
    """Whether other code has put something in the place of this method, on this one object."""
    return _foreign(owner, name, vars(owner).get(name)) is not None


def _foreign(owner: object, name: str, found: object) -> object:
    """Undoing a patch tends to leave the original behind as a bound method."""
    if isinstance(found, _Switch):
        return found.foreign
    is_own = found is None or (hasattr(type(owner), name) and found == _bound(owner, name))
    return None if is_own else found


def _bound(module: object, name: str) -> Any:
    return getattr(type(module), name).__get__(module)
