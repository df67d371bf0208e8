"""Decides how many workers there are, and has Ray place them."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..batch.launch import Install
from ..batch.workers import Worker
from ..compiler.worker import cores
from ..store.store import Store
from . import session
from .actor import Settings
from .pool import Pool


@contextmanager
def placed(
    address: str, count: int | None, install: Install, store: Store, logs: Path | None,
    say: Callable[[str], None],
) -> Iterator[Sequence[Worker]]:  # fmt: skip
    local, env, pool = address == session.LOCAL, dict(os.environ), Pool(store, say)
    with session.joined(address):
        import ray

        from .remote import Remote

        resources = ray.cluster_resources()
        count, gpus = _shares(count, int(resources.get("GPU", 0)), install, may_grow=not local)
        # Ray would give each one thread, and torch would give each all of them.
        threads = max(int(cores() if local else resources.get("CPU", 0)) // count, 1)
        overrides = {"OMP_NUM_THREADS": str(threads)}
        overrides |= {k: v for k, v in env.items() if k in overrides or k.startswith("WARMSTART_")}
        settings = Settings(install, env if local else None, overrides, logs if local else None)
        say(f"Starting {count} ComfyUI{'s' * (count > 1)} from {install.folder}, on Ray.")
        yield [Remote(f"worker {n}", settings, gpus, pool) for n in range(1, count + 1)]


def _shares(count: int | None, gpus: int, install: Install, *, may_grow: bool) -> tuple[int, float]:
    """The number of workers, and how much of a GPU each takes."""
    if install.flag("--cpu") is not None:
        return count or 1, 0
    if gpus:
        sharing = math.ceil((count or gpus) / gpus)
        return count or gpus, 1 if may_grow else math.floor(10_000 / sharing) / 10_000
    if count and may_grow:  # an autoscaler may add them
        return count, 1
    advice = "To wait for some, pass --workers" if may_grow else "To use the CPU, add `-- --cpu`"
    raise ValueError(f"Ray sees no GPU. {advice}")
