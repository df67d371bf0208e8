"""What a Python process has one of."""

import functools
import threading

import torch

from ..base.options import store_override, user_store
from ..runtime.engine import Engine
from ..threads.turn import Turn
from ..torchutil import devices

_PATIENCE = 1.0  # seconds; a callback that is merely slow should not let a second call in

_making = threading.Lock()
_turns: dict[torch.device, Turn] = {}


def engine() -> Engine:
    with _making:
        return _make_engine()


@functools.cache
def _make_engine() -> Engine:
    return Engine(store_override() or user_store())


def pipeline_turn(device: torch.device) -> Turn:
    """Calls of pipelines take turns, since a call changes its scheduler and may move its models."""
    return _turns.setdefault(devices.indexed(device), Turn(_PATIENCE))
