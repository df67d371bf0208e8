"""Owns what lasts for a process: the store, compiled code, the status, and optional memory."""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import __version__, kernels
from ..base.errors import Unsupported
from ..base.status import ModelReport, Status
from ..compiler.background import BackgroundCompiles
from ..compiler.kernel_builds import KernelBuilds, Norms
from ..compiler.queue import CompileQueue
from ..graphs.blocks import BlockGraphs
from ..graphs.steps import Capturer, StepGraphs
from ..guards.provenance import Verdict
from ..kernels import Kernels
from ..ops.attention import AttentionTuner
from ..ops.channels_last import ChannelsLast
from ..ops.fused import Fused
from ..ops.int8 import Int8Tuner
from ..regions.cache import Regions
from ..regions.named import Caches
from ..regions.progress import CompileProgress
from ..store import prune
from ..store.store import Store
from ..threads.turn import Turn
from ..torchutil import devices, environment
from ..weights.copies import WeightCopies
from ..weights.pristine import PristineWeights

_PATIENCE = 0.02  # seconds; to give up costs only the speed of one call


class ModelState:
    """What is kept for one model between runs. It refers neither to the model nor to a weight."""

    def __init__(self, report: ModelReport, status: Status, capturer: Capturer) -> None:
        self.report, self.derived = report, WeightCopies()
        self.graphs, self.block_graphs = StepGraphs(status, capturer), BlockGraphs(status, capturer)
        self.pristine, self.progress = PristineWeights(), CompileProgress()
        self.norms: Norms | None = None
        self.depth = 0  # of calls of the model that are under way, on the thread whose turn it is
        #: The plan and the epoch of the weights that the copies hold and the graphs read.
        self.filled_for: Hashable = None

    @property
    def holds_memory(self) -> bool:
        return bool(self.report.graphs or self.report.copy_bytes or self.report.pristine_bytes)

    def release(self) -> None:
        self.graphs.release()  # first, since graphs read the copies
        self.block_graphs.release()
        self.derived.release()
        self.pristine.release()
        self.filled_for = None
        self.update_report()

    def update_report(self) -> None:
        sizes = [*(graph.bytes for graph in self.graphs.graphs), *self.block_graphs.sizes]
        self.report.graphs, self.report.graph_bytes = len(sizes), sum(sizes)
        self.report.copy_bytes = self.derived.bytes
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
        self.attention = AttentionTuner(self.store, self.kernels)
        self.int8 = Int8Tuner(self.store, self.kernels)
        self.fused = Fused(self.kernels, self.status)
        self.verdicts: dict[object, Verdict] = {}
        self._lock = threading.Lock()
        self._kept: weakref.WeakKeyDictionary[nn.Module, ModelState] = weakref.WeakKeyDictionary()
        self._convolutions: dict[torch.device, ChannelsLast | str] = {}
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
            if model not in self._kept or self._kept[model].report.device != str(device):
                capturer = self._capturers.setdefault(device, Capturer(device))
                self._kept[model] = ModelState(
                    ModelReport(name, family, str(device)), self.status, capturer
                )
                weakref.finalize(model, self._kept[model].release).atexit = False
            return self._kept[model]

    def release(self, model: nn.Module) -> None:
        """Give back the optional memory of one model. Its compiled code stays."""
        if (kept := self._kept.get(model)) is not None:
            self.turn(torch.device(kept.report.device)).soon(kept.release)

    def release_all(self, device: torch.device) -> None:
        for kept in self._all_kept():
            if kept.report.device == str(device):
                self.turn(device).soon(kept.release)

    def holders(self, device: torch.device) -> list[nn.Module]:
        """The models for which optional memory is kept on a device."""
        with self._lock:
            kept = list(self._kept.items())
        return [model for model, k in kept if k.holds_memory and k.report.device == str(device)]

    def convolutions(self, device: torch.device) -> ChannelsLast | str:
        """The channels-last operations for a device, or the reason why there are none."""
        if device not in self._convolutions:
            try:
                found = kernels.load(device, self.store.kernel_folder)
                self._convolutions[device] = ChannelsLast(found)
            except Unsupported as error:
                self._convolutions[device] = str(error)
        return self._convolutions[device]

    def kernels(self, device: torch.device) -> Kernels | None:
        found = self.convolutions(device)
        return None if isinstance(found, str) else found.kernels

    def snapshot(self) -> dict[str, Any]:
        """The status, ready for JSON. Any thread may ask at any time."""
        return {
            "version": __version__,
            "store": str(self.store.root),
            **self.status.snapshot(),
            "compiling": self.queue.pending,
            "models": [asdict(kept.report) | kept.progress.snapshot() for kept in self._all_kept()],
            **{
                topic: {f"{d}: {shape}": name for (d, shape), name in tuner.choices.items()}
                for topic, tuner in (("attention", self.attention), ("int8", self.int8))
            },
        }

    def listing(self) -> dict[str, Any]:
        """The store's entries, most recently used first, ready for JSON. It reads the disk."""
        return prune.overview(self.store, prune.listing(self.store, environment.misfit))

    def _all_kept(self) -> list[ModelState]:
        with self._lock:
            return list(self._kept.values())
