"""Puts a function in place of a method on one object: for a `with` block, or until removed."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Override:
    """`handler(original, args, kwargs)` answers the calls, and sees the object unaltered."""

    def __init__(self, owner: object, name: str, handler: Callable[..., Any]) -> None:
        self._attributes, self._name, self._handler = vars(owner), name, handler
        self._original = getattr(owner, name)
        self._shadowed = self._attributes.get(name, _ABSENT)
        self._active = False

    def __enter__(self) -> None:
        self._active = True
        self._attributes[self._name] = self

    def __exit__(self, *_: object) -> None:
        self._active = False
        self._withdraw()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._active:  # somebody kept a reference
            return self._original(*args, **kwargs)
        withdrawn = self._withdraw()
        try:
            return self._handler(self._original, args, kwargs)
        finally:
            if withdrawn and self._attributes.get(self._name, _ABSENT) is self._shadowed:
                self._attributes[self._name] = self

    def _withdraw(self) -> bool:
        """Whatever other code has put in our place meanwhile stays there."""
        if self._attributes.get(self._name) is not self:
            return False
        if self._shadowed is _ABSENT:
            del self._attributes[self._name]
        else:
            self._attributes[self._name] = self._shadowed
        return True


class StandIn:
    """Takes a method's place on one module until `remove`. It does not keep the module alive.

    `handler(module, original, args, kwargs)` answers the calls. A copy of the module is plain.
    """

    def __init__(self, module: object, name: str, handler: Callable[..., Any]) -> None:
        self._module, self._name = weakref.ref(module), name
        self.handler: Callable[..., Any] | None = handler
        # Accelerate's hooks move weights and then call this attribute, so we go inside them.
        place = f"_old_{name}" if f"_old_{name}" in vars(module) else name
        earlier = vars(module).get(place)
        #: What other code had put there, which is then the original.
        self.foreign = None if earlier == _bound(module, name) else earlier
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

    def __reduce__(self) -> tuple[Any, ...]:
        if self.foreign is not None:
            return _first, (self.foreign,)
        return _bound, (self._module(), self._name)

    def remove(self) -> None:
        """Where other code has wrapped it meanwhile, it stays, and passes calls on."""
        self.handler, module = None, self._module()
        for place, value in list(vars(module).items()) if module is not None else ():
            if value is self:
                vars(module)[place] = self.foreign or _bound(module, self._name)
                if place == self._name and self.foreign is None:
                    del vars(module)[place]


def _bound(module: object, name: str) -> Any:
    return getattr(type(module), name).__get__(module)


def _first(value: object) -> object:
    return value
