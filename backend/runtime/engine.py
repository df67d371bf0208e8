"""Owns what lasts for a process: the store, compiled code, the status, and optional memory."""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import __version__
from ..base.status import ModelReport, Status
from ..compiler.background import BackgroundCompiles
from ..compiler.kernel_builds import KernelBuilds
from ..compiler.queue import CompileQueue
from ..graphs.cache import GraphCache
from ..graphs.capture import Capturer
from ..guards.provenance import Verdict
from ..ops.context import KernelLoader
from ..ops.tuning import Tuner
from ..regions.cache import Regions
from ..regions.named import Caches
from ..regions.request import CompileProgress
from ..store import prune
from ..store.store import Store
from ..threads.turn import Turn
from ..torchutil import devices, environment, toolchain
from ..weights.copies import PristineWeights, WeightCopies

_USUAL_JOBS = 4  # a UNet has three kinds of block, and its convolutions' kernels
_PATIENCE = 0.02  # seconds; to give up costs only the speed of one call


class ModelState:
    """What is kept for one model between runs. It refers neither to the model nor to a weight."""

    def __init__(self, report: ModelReport, graphs: GraphCache) -> None:
        self.report, self.graphs, self.progress = report, graphs, CompileProgress()
        self.copies, self.pristine = WeightCopies(), PristineWeights()
        self.depth = 0  # of calls of the model that are under way, on the thread whose turn it is
        #: The plan and the epoch of the weights that the copies hold and the graphs read.
        self.filled_for: Hashable = None
        self._identity: Hashable = None

    def begin_run(self) -> None:
        self.progress.begin_run()
        self.graphs.begin_run()

    def keep_graphs_for(self, identity: Hashable) -> None:
        """Given `Plan.identity`."""
        if identity != self._identity:
            self.graphs.release()
        self._identity = identity

    @property
    def holds_memory(self) -> bool:
        return bool(self.report.graphs or self.report.copy_bytes or self.report.pristine_bytes)

    def release(self) -> None:
        self.graphs.release()  # first, since graphs read the copies
        self.copies.release()
        self.pristine.release()
        self.filled_for = None
        self.update_report()

    def update_report(self) -> None:
        self.report.graphs, self.report.graph_bytes = self.graphs.count, self.graphs.bytes
        self.report.copy_bytes = self.copies.bytes
        self.report.pristine_bytes = self.pristine.bytes


class Engine:
    def __init__(self, folder: Path, queue: CompileQueue | None = None) -> None:
        self.store = Store(folder)
        self.status = Status()
        self.queue = queue or CompileQueue()
        self.regions = Regions(self.store, self.queue, self.status)
        self.kernel_builds = KernelBuilds(self.store, self.queue)
        self.background = BackgroundCompiles(self.queue, self.status)
        self.caches = Caches(self.store, self.regions.loader)
        self.kernels = KernelLoader(self.store.kernel_folder, self.status)
        self.tuner = Tuner(self.store)
        self.verdicts: dict[object, Verdict] = {}
        self._expected: set[str | None] = set()
        self._lock = threading.Lock()
        self._states: weakref.WeakKeyDictionary[nn.Module, ModelState] = weakref.WeakKeyDictionary()
        self._capturers: dict[torch.device, Capturer] = {}
        self._turns: dict[torch.device, Turn] = {}

    def turn(self, device: torch.device) -> Turn:
        """A step or a release needs it, since one thread's graphs read what another could free."""
        device = devices.indexed(device)
        return self._turns.get(device) or self._turns.setdefault(device, Turn(_PATIENCE))

    def state_of(
        self, model: nn.Module, name: str, family: str, device: torch.device
    ) -> ModelState:
        with self._lock:
            if model not in self._states or self._states[model].report.device != str(device):
                capturer = self._capturers.setdefault(device, Capturer(device))
                report = ModelReport(name, family, str(device))
                self._states[model] = ModelState(report, GraphCache(self.status, capturer))
                weakref.finalize(model, self._states[model].release).atexit = False
            return self._states[model]

    def expect(self, family: str | None, device: torch.device) -> None:
        """A model is about to be loaded. If the store has no code for it, workers get ready.

        Without a family, that is if it has none at all.
        """
        if family not in self._expected:
            self._expected.add(family)
            start = f"{family}," if family else ""
            known = any(name.startswith(start) for name in self.caches.names())
            if not known and not toolchain.missing(device):
                self.queue.expect(device, _USUAL_JOBS)

    def release(self, model: nn.Module) -> None:
        """Give back the optional memory of one model. Its compiled code stays."""
        if (state := self._states.get(model)) is not None:
            self.turn(torch.device(state.report.device)).soon(state.release)

    def release_all(self, device: torch.device) -> None:
        for state in self._all_states():
            if state.report.device == str(device):
                self.turn(device).soon(state.release)

    def holders(self, device: torch.device) -> list[nn.Module]:
        """The models for which optional memory is kept on a device."""
        with self._lock:
            state = list(self._states.items())
        return [model for model, k in state if k.holds_memory and k.report.device == str(device)]

    def snapshot(self) -> dict[str, Any]:
        """The status, ready for JSON. Any thread may ask at any time."""
        return {
            "version": __version__,
            "store": str(self.store.root),
            **self.status.snapshot(),
            "compiling": self.queue.compiling,
            "models": [
                asdict(state.report) | state.progress.snapshot() for state in self._all_states()
            ],
            **self.tuner.snapshot(),
        }

    def listing(self) -> dict[str, Any]:
        """The store's entries, most recently used first, ready for JSON. It reads the disk."""
        return prune.overview(self.store, prune.listing(self.store, environment.misfit))

    def _all_states(self) -> list[ModelState]:
        with self._lock:
            return list(self._states.values())
