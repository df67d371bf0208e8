"""Stands in for one half of an autoencoder, if that is safe, right and faster."""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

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
from ..ops.own_kernels import NotBuilt, RunKernels
from ..runtime.engine import Engine
from ..runtime.fallback import rules_everything_out
from ..torchutil import devices
from .checks import Checks, Forward, Undecided
from .network import Network, Outcome, Port
from .reports import BEING_CHECKED
from .weights import borrowed

_ATTEMPTS = 4  # each in half the room of the one before
_WASTE = 1.25  # what an allocator reserves for each byte in use
_WORKSPACE = 2**27  # bytes, for cuDNN and cuBLAS
_EAGERS_MEMORY = 2  # times ours, about
# Seconds that our way may take on a probe, where nothing waits. A race takes ten times as long.
_PROBE_TIME = 0.02
# Seconds of preparing, after which a job that does not wait leaves the rest to later ones.
_PATIENCE = 0.08
_MOST_CUTS = 3  # of a rehearsal, which gets further each time
_WORTH_A_WAIT = 2**33  # elements of maps. On these, even the fastest card saves what all that costs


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
    size: int  # elements of its whole input
    preparing: float = 0.0  # seconds so far
    has_checked: bool = False
    has_run: bool = False

    @contextmanager
    def prepares(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.preparing += time.perf_counter() - started


class VaeRunner:
    """It keeps no tensor between calls. Its `Unsupported` means: run the whole job without it."""

    def __init__(
        self, engine: Engine, model: nn.Module, describe: Callable[[], Network], *, decodes: bool
    ) -> None:
        """`describe` gives the half as it is now, and may fail on layers that it does not know."""
        self.model, self.latest = model, (0, 0)  # the stages and the strips of the latest call
        self._engine, self._describe, self._decodes = engine, describe, decodes
        self._described: _Described | None = None
        # Passes serve all models of one structure, so that a model that is loaded anew is fast
        # at once. A failure may be due to these weights, or to a busy machine.
        self._passed, self._failed = engine.verdicts, dict[object, Verdict]()
        self._verdicts = ChainMap(self._failed, self._passed)
        self._ordered: Sequence[Hashable] = ()  # forms of kernels that a job had to go without
        self._paces: dict[Hashable, float] = {}  # our least seconds for an element of the input
        self._undecided: dict[Hashable, int] = {}  # the side of the probe that was too small

    def begin(self, host: Host, options: Options, *, measure: bool = True, size: int = 0) -> VaeJob:
        """While kernels are on order it raises, before the host has done work that is then lost."""
        orders = self._engine.kernel_builds.for_run(host, options)
        kernels = self._engine.kernels.for_run(host.device, options, orders)
        if orders is not None and any(map(orders.is_late, self._ordered)):
            raise NotBuilt
        return VaeJob(host, kernels, measure, waits=orders is None, size=size)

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

    def call(
        self, job: VaeJob, eager: Forward, args: Any, kwargs: Any, port: Port | None = None
    ) -> Tensor:
        """`eager(*args, **kwargs)`, which is the method that the network stands in for."""
        return self._call(job, self._current(job.host), eager, args, kwargs, port)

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
        self,
        job: VaeJob,
        half: _Described,
        eager: Forward,
        args: Any,
        kwargs: Any,
        port: Port | None = None,
    ) -> Tensor:
        network, x = half.network, args[0] if len(args) == 1 and not kwargs else None
        if not (
            isinstance(x, Tensor) and type(x) is Tensor and network.takes(x.shape) and x.numel()
        ):
            raise Unsupported("its input is not of the usual kind")
        free = min(job.host.memory.free(), 2**60)
        run_on = partial(self._run, job.host, half, free - half.overhead(x.dtype))
        run = partial(run_on, job.kernels.own)
        checks = Checks(network, self._decodes, x, lambda *a, **k: run(*a, **k).result, eager)
        kind = half.structure.key, x.device, x.ndim, checks.kind
        self._prepare(job, half, kind, checks, lambda kernels: run_on(kernels, checks.probe))
        # If eager has no room, the question of speed does not arise.
        has_room = _EAGERS_MEMORY * half.bytes_needed(x.shape, x.dtype) < free
        is_open = job.measure and has_room and not self._is_faster(job, half, kind, checks)
        started = time.perf_counter()
        job.has_run = True
        result, strips = run(x, port)
        if is_open:
            devices.synchronize(x.device)
            pace = (time.perf_counter() - started) / x.numel()
            self._paces[kind] = min(pace, self._paces.get(kind, math.inf))
        self.latest = len(network.stages), strips
        counts = {"vae_calls": 1, "vae_strips": strips, "kernel_calls": len(network.stages)}
        self._engine.status.count(counts)
        return result

    def _prepare(
        self, job: VaeJob, half: _Described, kind: Hashable, checks: Checks,
        rehearse: Callable[[Kernels], object],
    ) -> None:  # fmt: skip
        """Each step is slow once. So is the first real call after them, for cuDNN's plans."""
        shape, size = checks.like.shape, max(job.size, checks.like.numel())

        def may_stop() -> bool:
            if job.waits or job.has_run:
                return False
            return half.network.work(shape) * size / shape[1:].numel() < _WORTH_A_WAIT

        steps = (
            partial(self._require_kernels, job, kind, rehearse, may_stop),
            partial(self._require, job, half, (kind, "code"), checks.require_own_code),
            partial(self._require, job, half, kind, checks.require_same_result),
        )
        for step in steps:
            step()
            if job.preparing > _PATIENCE and may_stop():
                raise NoCode(BEING_CHECKED, for_now=True)

    def _require_kernels(
        self, job: VaeJob, kind: Hashable, rehearse: Callable[[Kernels], object],
        may_stop: Callable[[], bool],
    ) -> None:  # fmt: skip
        """The first rehearsal has CUDA load much of torch's code, so it may take a few jobs."""
        loader, owner = self._engine.kernels, type(self.model)
        may_cut, deadline = loader.cut_short[owner] < _MOST_CUTS, time.perf_counter() + _PATIENCE

        def in_time(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if may_cut and time.perf_counter() > deadline and may_stop():
                loader.cut_short[owner] += 1
                raise NoCode(BEING_CHECKED, for_now=True)
            return kernel(*args, **kwargs)

        def use(kernels: Kernels) -> None:
            with job.prepares():
                rehearse(Kernels._make(partial(in_time, kernel) for kernel in kernels))

        try:
            job.kernels.require(owner, kind, use)
        except NotBuilt:
            self._ordered = loader.rehearsed[owner][kind]
            raise

    def _is_faster(self, job: VaeJob, half: _Described, kind: Hashable, checks: Checks) -> bool:
        """False if the race is put off. Raises `Unsupported` if eager has won it.

        A job that does not wait makes one check at most. An earlier one shows what probe is small.
        """
        store, key, question = self._engine.store, half.structure.key, (kind, checks.side)
        side = checks.side
        if question not in self._verdicts:
            if not checks.needs_race(store, key):
                return True
            if not job.waits:
                if job.has_checked or kind not in self._paces:
                    return False
                side = checks.side_within(_PROBE_TIME / self._paces[kind])
            if side <= self._undecided.get(question, 0):
                return False
        try:
            self._require(job, half, question, lambda _: checks.require_faster(store, key, side))
        except Undecided:  # a first call's pace includes cuDNN's plans, so a larger one may follow
            self._undecided[question] = side
            return False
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
                with job.prepares(), _failing_softly():
                    check(recorder)
            except (OutOfRoom, NoCode):  # which say nothing about the next time
                raise
            except Unsupported as error:
                problem = str(error)
            verdict = Verdict(recorder.provenance(), problem)
            self._failed.pop(question, None)
            (self._passed if problem is None else self._failed)[question] = verdict
        if verdict.problem is not None:
            raise Unsupported(verdict.problem)

    def _run(
        self,
        host: Host,
        half: _Described,
        free: float,
        kernels: Kernels,
        x: Tensor,
        port: Port | None = None,
        recorder: Recorder | None = None,
    ) -> Outcome:
        """A `recorder` does not see the borrowing, which is the host's work."""
        network, room = half.network, max(int(free / _WASTE / x.element_size()), 1)
        for _ in range(_ATTEMPTS):
            try:
                with _failing_softly(), borrowed(host, half.structure.slots, x.dtype) as weights:
                    ops = network.operations(kernels, host, weights)
                    work = partial(network.run, ops, x, room, port)
                    return work() if recorder is None else cast(Outcome, recorder.call(work))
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
