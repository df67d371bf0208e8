"""What a Python process has one of."""

import functools
import threading
from collections import defaultdict

import torch

from .. import devices
from ..engine import Engine
from ..options import store_override, user_store

_making = threading.Lock()
_turns: defaultdict[torch.device, threading.RLock] = defaultdict(threading.RLock)


def engine() -> Engine:
    with _making:
        return _make_engine()


@functools.cache
def _make_engine() -> Engine:
    return Engine(store_override() or user_store())


def turn(device: torch.device) -> threading.RLock:
    """Threads take turns on a device. Work of another thread would spoil a graph's capture."""
    device = devices.indexed(device)
    with _making:
        return _turns[device]
