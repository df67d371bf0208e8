"""Stands in for one half of an autoencoder, if that is safe, right and faster."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.errors import (
    NoCode,
    OutOfRoom,
    Unsupported,
    drop_frames,
    recovering_from_memory,
    summary,
)
from ..base.options import Options
from ..base.override import Override
from ..guards.provenance import Verdict
from ..guards.reach import Purpose
from ..guards.recorder import Recorder
from ..host import Host
from ..kernels import Kernels
from ..model.classes import Classes
from ..model.structure import Structure
from ..ops.own_kernels import RunKernels
from ..runtime.engine import Engine
from ..runtime.fallback import rules_everything_out
from ..torchutil import devices
from .checks import Checks, Forward
from .network import Network, Outcome
from .weights import borrowed

_ATTEMPTS = 4  # each in half the room of the one before
_WASTE = 1.25  # what an allocator reserves for each byte in use
_WORKSPACE = 2**27  # bytes, for cuDNN and cuBLAS
_EAGERS_MEMORY = 2  # times ours, about
# Seconds that our way may take on a probe, where nothing waits. A race takes ten times as long.
_PROBE_TIME = 0.02


class _Described(NamedTuple):
    """The half as it was when it was last looked at."""

    classes: Classes
    structure: Structure
    network: Network
    weights: int  # elements, a video's repacked copies included

    def overhead(self, dtype: torch.dtype) -> int:
        return self.weights * dtype.itemsize + _WORKSPACE

    def bytes_needed(self, shape: Sequence[int], dtype: torch.dtype) -> float:
        return self.network.peak_elements(shape) * dtype.itemsize * _WASTE + self.overhead(dtype)


@dataclass
class VaeJob:
    """One decode or encode, which a host may make in many calls."""

    host: Host
    kernels: RunKernels
    measure: bool  # whether eager is to run if it is faster
    waits: bool  # for builds and timings
    has_checked: bool = False


class VaeRunner:
    """It keeps no tensor between calls. Its `Unsupported` means: run the whole job without it."""

    def __init__(
        self, engine: Engine, model: nn.Module, describe: Callable[[], Network], *, decodes: bool
    ) -> None:
        """`describe` gives the half as it is now, and may fail on layers that it does not know."""
        self.model, self.latest = model, (0, 0)  # the stages and the strips of the latest call
        self._engine, self._describe, self._decodes = engine, describe, decodes
        self._described: _Described | None = None
        self._verdicts: dict[Hashable, Verdict] = {}
        self._paces: dict[Hashable, float] = {}  # our least seconds for an element of the input

    def begin(self, host: Host, options: Options, *, measure: bool = True) -> VaeJob:
        orders = self._engine.kernel_builds.for_run(host, options)
        kernels = self._engine.kernels.for_run(host.device, options, orders)
        return VaeJob(host, kernels, measure, waits=orders is None)

    def network(self, host: Host) -> Network:
        return self._current(host).network

    def bytes_needed(self, host: Host, shape: Sequence[int], dtype: torch.dtype) -> float:
        """For one sample to run without strips."""
        return self._current(host).bytes_needed(shape, dtype)

    @contextmanager
    def active(self, job: VaeJob) -> Iterator[None]:
        """The model's own `decode` or `encode` is the fast one meanwhile."""
        half = self._current(job.host)
        with Override(half.network.part, half.network.method, partial(self._call, job, half)):
            yield

    def call(self, job: VaeJob, eager: Forward, args: Any, kwargs: Any) -> Tensor:
        """`eager(*args, **kwargs)`, which is the method that the network stands in for."""
        return self._call(job, self._current(job.host), eager, args, kwargs)

    def _current(self, host: Host) -> _Described:
        if reason := rules_everything_out(host.device):
            raise Unsupported(reason)
        known, self._described = self._described, None
        if known is None or known.classes.changed() or known.structure.changed():
            classes = Classes(host)
            other = getattr(self.model, "encoder" if self._decodes else "decoder", None)
            structure = Structure(self.model, host, classes, [other] if other else [])
            if structure.problem is not None:
                raise Unsupported(structure.problem)
            try:
                network = self._describe()
            except (AttributeError, ValueError) as error:
                raise Unsupported(f"its layers are not the usual ones ({error})") from None
            weights = sum(slot.stored().numel() for slot in structure.slots)
            known = _Described(classes, structure, network, weights * (1 + network.video))
        self._described = known
        return known

    def _call(
        self, job: VaeJob, half: _Described, eager: Forward, args: Any, kwargs: Any
    ) -> Tensor:
        network, x = half.network, args[0] if len(args) == 1 and not kwargs else None
        usual = type(x) is Tensor and x.ndim == 4 + network.video and x.shape[1] == network.channels
        if not (isinstance(x, Tensor) and usual and x.numel()):
            raise Unsupported("its input is not of the usual kind")
        free = min(job.host.memory.free(), 2**60)
        run_on = partial(self._run, job.host, half, free - half.overhead(x.dtype))
        run = partial(run_on, job.kernels.own)
        checks = Checks(network, self._decodes, x, lambda given: run(given).result, eager)
        kind = half.structure.key, x.device, checks.kind
        job.kernels.require(self.model, kind, lambda kernels: run_on(kernels, checks.probe))
        self._require(job, half, kind, checks.require_same_result)
        # If eager has no room, the question of speed does not arise.
        has_room = _EAGERS_MEMORY * half.bytes_needed(x.shape, x.dtype) < free
        is_open = job.measure and has_room and not self._is_faster(job, half, kind, checks)
        started = time.perf_counter()
        result, strips = run(x)
        if is_open:
            devices.synchronize(x.device)
            pace = (time.perf_counter() - started) / x.numel()
            self._paces[kind] = min(pace, self._paces.get(kind, math.inf))
        self.latest = len(network.stages), strips
        counts = {"vae_calls": 1, "vae_strips": strips, "kernel_calls": len(network.stages)}
        self._engine.status.count(counts)
        return result

    def _is_faster(self, job: VaeJob, half: _Described, kind: Hashable, checks: Checks) -> bool:
        """False if the race is put off. Raises `Unsupported` if eager has won it.

        A job that does not wait makes one check at most. An earlier one shows what probe is small.
        """
        store, key, question = self._engine.store, half.structure.key, (kind, checks.side)
        if question not in self._verdicts and not checks.needs_race(store, key):
            return True
        most = math.inf
        if not job.waits and question not in self._verdicts:
            if job.has_checked or kind not in self._paces:
                return False
            most = _PROBE_TIME / self._paces[kind]
        self._require(job, half, question, lambda _: checks.require_faster(store, key, most))
        return True

    def _require(
        self, job: VaeJob, half: _Described, question: Hashable, check: Callable[[Recorder], None]
    ) -> None:
        """A check is made once, and again if a function that it recorded has been replaced."""
        verdict = self._verdicts.get(question)
        if verdict is None or verdict.provenance.changed_state():
            job.has_checked = True
            recorder, problem = Recorder(job.host, half.structure.packages, Purpose.REWRITE), None
            try:
                with _failing_softly():
                    check(recorder)
            except (OutOfRoom, NoCode):  # which say nothing about the next time
                raise
            except Unsupported as error:
                problem = str(error)
            verdict = self._verdicts[question] = Verdict(recorder.provenance(), problem)
        if verdict.problem is not None:
            raise Unsupported(verdict.problem)

    def _run(
        self, host: Host, half: _Described, free: float, kernels: Kernels, x: Tensor
    ) -> Outcome:
        network, room = half.network, max(int(free / _WASTE / x.element_size()), 1)
        for _ in range(_ATTEMPTS):
            try:
                with _failing_softly(), borrowed(host, half.structure.slots, x.dtype) as weights:
                    return network.run(network.operations(kernels, host, weights), x, room)
            except OutOfRoom as error:
                reason = str(error)
            self._engine.release_all(host.device)
            host.memory.reclaim(0)
            room = min(room, network.peak_elements(x.shape) * len(x)) // 2
        raise OutOfRoom(reason)


@contextmanager
def _failing_softly() -> Iterator[None]:
    """Nobody else's code runs in here, so after any failure eager can start again."""
    try:
        with recovering_from_memory():
            yield
    except Unsupported:
        raise
    except Exception as error:
        drop_frames(error)
        raise Unsupported(f"the faster way failed ({summary(error)})") from None
