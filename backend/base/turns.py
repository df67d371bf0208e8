"""Lets the workers of one batch take turns, so that each thing is compiled or measured once.

`cluster/exchange.py` is the other side. A turn lasts as long as a connection to it. Before it
begins, whatever the other workers have made is put in this process's store.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

VARIABLE = "WARMSTART_TURNS"  # the exchange's key in hex, a space, and its port on loopback
NEWS, NO_NEWS = b"news", b"none"

_Made = TypeVar("_Made")
_has_turn = ContextVar("warmstart_turn", default=False)


def shared() -> bool:
    """Whether other workers must give the same pictures as this process."""
    return VARIABLE in os.environ


def once(find: Callable[[], _Made | None], make: Callable[[], _Made]) -> _Made:
    """For a thing that `find` has just missed in the store. `make` saves it there."""
    while shared() and not _has_turn.get():
        with _turn() as news:
            if not news:
                return make()
        if (found := find()) is not None:  # outside the turn, since loading takes a while
            return found
    return make()


@contextmanager
def _turn() -> Iterator[bool]:
    from multiprocessing.connection import Client

    key, port = os.environ[VARIABLE].split()
    address = "127.0.0.1", int(port)
    with ExitStack() as turn:
        news = False
        with suppress(OSError, EOFError):  # without the exchange, the job still finishes
            connection = turn.enter_context(Client(address, authkey=bytes.fromhex(key)))
            news = connection.recv_bytes() == NEWS
        turn.callback(_has_turn.reset, _has_turn.set(True))
        yield news
