"""Stands in for one half of an autoencoder, if that is safe, right and faster."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.errors import OutOfRoom, Unsupported, drop_frames, recovering_from_memory, summary
from ..base.override import Override
from ..guards.provenance import Verdict
from ..guards.reach import Purpose
from ..guards.recorder import Recorder
from ..host import Host
from ..kernels import Kernels
from ..model.classes import Classes
from ..model.structure import Structure
from ..runtime.engine import Engine
from ..runtime.fallback import rules_everything_out
from .checks import Checks, Forward
from .network import Network, Outcome
from .weights import borrowed

_ATTEMPTS = 4  # each in half the room of the one before
_WASTE = 1.25  # what an allocator reserves for each byte in use
_WORKSPACE = 2**27  # bytes, for cuDNN and cuBLAS
_EAGERS_MEMORY = 2  # times ours, about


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


class VaeRunner:
    """It keeps no tensor between calls. Its `Unsupported` means: run the whole job without it.

    Triton builds the kernels in its first call on a machine, and not in the background.
    """

    def __init__(
        self, engine: Engine, model: nn.Module, describe: Callable[[], Network], *, decodes: bool
    ) -> None:
        """`describe` gives the half as it is now, and may fail on layers that it does not know."""
        self.model, self.latest = model, (0, 0)  # the stages and the strips of the latest call
        self._engine, self._describe, self._decodes = engine, describe, decodes
        self._described: _Described | None = None
        self._verdicts: dict[Hashable, Verdict] = {}

    def network(self, host: Host) -> Network:
        return self._current(host).network

    def bytes_needed(self, host: Host, shape: Sequence[int], dtype: torch.dtype) -> float:
        """For one sample to run without strips."""
        return self._current(host).bytes_needed(shape, dtype)

    @contextmanager
    def active(self, host: Host, *, measure: bool = True) -> Iterator[None]:
        """The model's own `decode` or `encode` is the fast one meanwhile."""
        half = self._current(host)
        handler = partial(self._call, host, half, measure)
        with Override(half.network.part, half.network.method, handler):
            yield

    def call(self, host: Host, eager: Forward, args: Any, kwargs: Any) -> Tensor:
        """`eager(*args, **kwargs)`, which is the method that the network stands in for."""
        return self._call(host, self._current(host), True, eager, args, kwargs)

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
        self, host: Host, half: _Described, measure: bool, eager: Forward, args: Any, kwargs: Any
    ) -> Tensor:
        network, x = half.network, args[0] if len(args) == 1 and not kwargs else None
        usual = type(x) is Tensor and x.ndim == 4 + network.video and x.shape[1] == network.channels
        if not (isinstance(x, Tensor) and usual and x.numel()):
            raise Unsupported("its input is not of the usual kind")
        kernels = self._engine.kernels.load(host.device)
        free = min(host.memory.free(), 2**60)
        room = free - half.overhead(x.dtype)
        run = partial(self._run, host, half, kernels, room)
        checks = Checks(network, self._decodes, x, lambda given: run(given).result, eager)
        key, require = half.structure.key, partial(self._require, host, half)
        kind = key, x.device, checks.kind
        require(kind, checks.require_same_result)
        # If eager has no room, the question of speed does not arise.
        if measure and _EAGERS_MEMORY * half.bytes_needed(x.shape, x.dtype) < free:
            require((kind, checks.side), lambda _: checks.require_faster(self._engine.store, key))
        result, strips = run(x)
        self.latest = len(network.stages), strips
        counts = {"vae_calls": 1, "vae_strips": strips, "kernel_calls": len(network.stages)}
        self._engine.status.count(counts)
        return result

    def _require(
        self, host: Host, half: _Described, question: Hashable, check: Callable[[Recorder], None]
    ) -> None:
        """A check is made once, and again if a function that it recorded has been replaced."""
        verdict = self._verdicts.get(question)
        if verdict is None or verdict.provenance.changed_state():
            recorder, problem = Recorder(host, half.structure.packages, Purpose.REWRITE), None
            try:
                with _failing_softly():
                    check(recorder)
            except OutOfRoom:  # which says nothing about the next time
                raise
            except Unsupported as error:
                problem = str(error)
            verdict = self._verdicts[question] = Verdict(recorder.provenance(), problem)
        if verdict.problem is not None:
            raise Unsupported(verdict.problem)

    def _run(
        self, host: Host, half: _Described, kernels: Kernels, free: float, x: Tensor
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
