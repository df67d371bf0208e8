"""Stands in for one half of an autoencoder, if that is safe, right and faster."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.errors import OutOfRoom, Unsupported, drop_frames, recovering_from_memory, summary
from ..base.override import Override
from ..guards.provenance import Provenance
from ..guards.recorder import Recorder
from ..host import Host
from ..kernels import Kernels
from ..model.classes import Classes
from ..model.structure import Structure
from ..runtime.engine import Engine
from ..runtime.fallback import rules_everything_out
from .coder import Coder, Outcome
from .first_use import Trial
from .rounding import Forward
from .weights import borrowed

_ATTEMPTS = 4  # each in half the room of the one before
_WASTE = 1.25  # what an allocator reserves for each byte in use
_WORKSPACE = 2**27  # bytes, for cuDNN and cuBLAS
_EAGERS_MEMORY = 2  # times ours, about


class _Reading(NamedTuple):
    """The half as it was when it was last looked at."""

    classes: Classes
    structure: Structure
    coder: Coder
    weights: int  # elements, a video's repacked copies included

    def overhead(self, dtype: torch.dtype) -> int:
        return self.weights * dtype.itemsize + _WORKSPACE

    def bytes_needed(self, shape: Sequence[int], dtype: torch.dtype) -> float:
        return self.coder.elements(shape) * dtype.itemsize * _WASTE + self.overhead(dtype)


class Speedup:
    """It keeps no tensor between calls. Its `Unsupported` means: run the whole job without it."""

    def __init__(
        self, engine: Engine, model: nn.Module, read: Callable[[], Coder], *, decodes: bool
    ) -> None:
        """`read` describes the half as it is now, and may fail on layers that it does not know."""
        self.model, self.latest = model, (0, 0)  # the stages and the strips of the latest call
        self._engine, self._read, self._decodes = engine, read, decodes
        self._reading: _Reading | None = None
        self._verdicts: dict[Hashable, str | None] = {}
        self._checked: dict[Hashable, Provenance] = {}  # the functions that a verdict is about

    def coder(self, host: Host) -> Coder:
        return self._current(host).coder

    def bytes_needed(self, host: Host, shape: Sequence[int], dtype: torch.dtype) -> float:
        """For one sample to run without strips."""
        return self._current(host).bytes_needed(shape, dtype)

    @contextmanager
    def active(self, host: Host, *, measure: bool = True) -> Iterator[None]:
        """The model's own `decode` or `encode` is the fast one meanwhile."""
        reading = self._current(host)
        handler = partial(self._call, host, reading, measure)
        with Override(reading.coder.part, reading.coder.method, handler):
            yield

    def call(self, host: Host, eager: Forward, args: Any, kwargs: Any) -> Tensor:
        """`eager(*args, **kwargs)`, which is the method that the coder stands in for."""
        return self._call(host, self._current(host), True, eager, args, kwargs)

    def _current(self, host: Host) -> _Reading:
        if reason := rules_everything_out(host.device):
            raise Unsupported(reason)
        known, self._reading = self._reading, None
        if known is None or known.classes.changed() or known.structure.changed():
            classes = Classes(host)
            other = getattr(self.model, "encoder" if self._decodes else "decoder", None)
            structure = Structure(self.model, host, classes, [other] if other else [])
            if structure.problem is not None:
                raise Unsupported(structure.problem)
            try:
                coder = self._read()
            except (AttributeError, ValueError) as error:
                raise Unsupported(f"its layers are not the usual ones ({error})") from None
            weights = sum(slot.stored().numel() for slot in structure.slots)
            known = _Reading(classes, structure, coder, weights * (1 + coder.video))
        self._reading = known
        return known

    def _call(
        self, host: Host, reading: _Reading, measure: bool, eager: Forward, args: Any, kwargs: Any
    ) -> Tensor:
        coder, x = reading.coder, args[0] if len(args) == 1 and not kwargs else None
        usual = type(x) is Tensor and x.ndim == 4 + coder.video and x.shape[1] == coder.channels
        if not (isinstance(x, Tensor) and usual and x.numel()):
            raise Unsupported("its input is not of the usual kind")
        kernels = self._engine.kernels.load(host.device)
        free = min(host.memory.free(), 2**60)
        room = free - reading.overhead(x.dtype)
        run = partial(self._run, host, reading, kernels, room)
        trial = Trial(coder, self._decodes, x, lambda given: run(given).result, eager)
        kind = (reading.structure.key, x.device, trial.kind)
        self._check(host, reading, kind, trial)
        # If eager has no room, the question of speed does not arise.
        if measure and _EAGERS_MEMORY * reading.bytes_needed(x.shape, x.dtype) < free:
            self._once((kind, trial.side), partial(trial.race, self._engine.store, kind[0]))
        result, strips = run(x)
        self.latest = len(coder.stages), strips
        counts = {"vae_calls": 1, "vae_strips": strips, "kernel_calls": len(coder.stages)}
        self._engine.status.count(counts)
        return result

    def _check(self, host: Host, reading: _Reading, kind: Hashable, trial: Trial) -> None:
        if kind in self._checked and not self._checked[kind].changed_state():
            if reason := self._verdicts[kind]:
                raise Unsupported(reason)
            return
        self._checked.pop(kind, None)
        self._verdicts.pop(kind, None)
        recorder = Recorder(host, reading.structure.packages, code_only=True)
        try:
            self._once(kind, partial(trial.check, recorder))
        finally:
            if kind in self._verdicts:
                self._checked[kind] = recorder.provenance()

    def _once(self, question: Hashable, ask: Callable[[], None]) -> None:
        if question not in self._verdicts:
            try:
                with _giving_way():
                    ask()
            except OutOfRoom:
                raise
            except Unsupported as error:
                self._verdicts[question] = str(error)
            else:
                self._verdicts[question] = None
        if reason := self._verdicts[question]:
            raise Unsupported(reason)

    def _run(
        self, host: Host, reading: _Reading, kernels: Kernels, free: float, x: Tensor
    ) -> Outcome:
        coder, room = reading.coder, max(int(free / _WASTE / x.element_size()), 1)
        for _ in range(_ATTEMPTS):
            try:
                with _giving_way(), borrowed(host, reading.structure.slots, x.dtype) as weights:
                    return coder.run(coder.operations(kernels, host, weights), x, room)
            except OutOfRoom as error:
                reason = str(error)
            self._engine.release_all(host.device)
            host.memory.reclaim(0)
            room = min(room, coder.elements(x.shape) * len(x)) // 2
        raise OutOfRoom(reason)


@contextmanager
def _giving_way() -> Iterator[None]:
    """Nobody else's code runs in here, so after any failure eager can start again."""
    try:
        with recovering_from_memory():
            yield
    except Unsupported:
        raise
    except Exception as error:
        drop_frames(error)
        raise Unsupported(f"the faster way failed ({summary(error)})") from None
