"""Gives a host's global functions other meanings, for one thread.

A module's names are the same for all threads. So each name gets a switch, which calls what was
there before unless the caller is the thread that swapped it. Unlike an `Override`, it is a
plain function, and names that held one function share one, since the host compares them.
"""

import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

#: A table of names, a name in it, and what takes its place.
Swap = tuple[dict[str, Any], str, Callable[..., Any]]

_originals: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


@contextmanager
def swapped(swaps: Iterable[Swap]) -> Iterator[None]:
    """Names that a table lacks are left out. Two threads must not be inside it at once."""
    owners = {threading.get_ident()}

    @functools.cache
    def switch(old: Callable[..., Any], new: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(old)
        def either(*args: Any, **kwargs: Any) -> Any:
            return (new if threading.get_ident() in owners else old)(*args, **kwargs)

        _originals[either] = old
        return either

    made = [(t, name, t[name], switch(t[name], new)) for t, name, new in swaps if name in t]
    try:
        for table, name, _, either in made:
            table[name] = either
        yield
    finally:
        owners.clear()  # another thread may have kept a switch
        for table, name, old, either in made:
            if table.get(name) is either:
                table[name] = old


def original(value: object) -> object:
    """What a guard must see in place of a switch, so that another thread's trace is no change."""
    return _originals.get(value, value) if type(value) is types.FunctionType else value
