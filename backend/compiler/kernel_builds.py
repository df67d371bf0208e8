"""Has Triton build our own kernels in a worker, so that a run in the background does not wait."""

import functools
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import kernels
from ..base.errors import NoCode
from ..base.options import Options
from ..host import Host
from ..store.store import KERNELS_BUILT, Store
from ..torchutil import environment, toolchain
from .queue import Cancelled, CompileQueue, Job

#: The channels and groups of a model's GroupNorms. With the dtype, they pick the kernels' forms.
Norms = Sequence[Sequence[int]]


def _norms_of(model: nn.Module) -> Norms:
    layers = (layer for layer in model.modules() if isinstance(layer, nn.GroupNorm))
    return tuple(sorted({(layer.num_channels, layer.num_groups) for layer in layers}))


class KernelBuilds:
    """A note in the store says that they were built. A form that is missing is built when used."""

    def __init__(self, store: Store, queue: CompileQueue) -> None:
        self._store, self._queue = store, queue
        self._jobs: dict[object, Job | None] = {}  # None once there is nothing to wait for
        self._norms = weakref.WeakKeyDictionary[nn.Module, Norms]()

    def pending(
        self, model: nn.Module, host: Host, dtype: torch.dtype, options: Options
    ) -> Job | None:
        """The build that a run in the background goes on without, if there is one."""
        if (norms := self._norms.get(model)) is None:
            norms = self._norms[model] = _norms_of(model)
        key = (host.device, dtype, norms)
        if (job := self._jobs.get(key)) is not None and isinstance(job.failure, Cancelled):
            del self._jobs[key]
        if key not in self._jobs or (job is not None and not options.background):
            name = str(dtype).removeprefix("torch.")
            forms = f"{_version()} {name} {norms}"
            question = environment.machine(host.device) | {"kernels": forms}
            if self._store.choice(question) or toolchain.missing_for_kernels(host.device):
                self._jobs[key] = None
            elif not options.background:
                self._note(question)  # this run builds them as it goes
                self._jobs[key] = None
            elif options.on_miss != "compile":
                raise NoCode("the store has no convolution kernels for this model", for_now=True)
            else:
                self._jobs[key] = self._order(host, question, {"dtype": name, "norms": norms})
        return job if (job := self._jobs[key]) and not job.result.done() else None

    def _order(self, host: Host, question: dict[str, str], task: dict[str, Any]) -> Job:
        task |= {"device": str(host.device), "kernel_folder": str(self._store.kernel_folder)}
        job = Job(host, lambda: task, lambda *_: self._note(question))
        self._queue.submit(job)
        return job

    def _note(self, question: dict[str, str]) -> None:
        with suppress(OSError):
            self._store.save_choice(question, KERNELS_BUILT, {})


@functools.cache
def _version() -> str:
    return environment.source_digest(*sorted(Path(kernels.__file__).parent.rglob("*.py")))


def build(device: torch.device, folder: Path, dtype: torch.dtype, norms: Norms) -> None:
    """Runs each form that a convolution block uses, on a few zeros."""
    found = kernels.load(device, folder)
    for channels, groups in norms:
        x = torch.zeros(2, 64, channels, dtype=dtype, device=device)
        vector = x.new_zeros(channels)
        norm = functools.partial(found.group_norm, x, groups, vector, vector, 1e-5)
        norm()
        norm(silu=True)
        norm(silu=True, channel_shift=vector, sample_shift=x.new_zeros(2, channels))
        found.residual_add(x, x, vector)
    square = torch.zeros(16, 16, dtype=dtype, device=device)
    found.silu_linear(square, square, square[0])


def start_triton(device: torch.device, folder: Path) -> None:
    """Triton builds a module for the driver on first use. This way it comes from the store."""
    if device.type == "cuda":
        with suppress(Exception):  # whatever needs Triton will meet the same error, and report it
            from ..kernels.binaries import start_driver

            start_driver(folder)
