"""Stands in for one half of an autoencoder, if that is safe, right and faster."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import fingerprint
from ..engine import Engine
from ..errors import OutOfRoom, Unsupported, is_out_of_memory, summary
from ..host import Host
from ..override import Override
from ..runtime import _rules_everything_out as rules_everything_out
from ..structure import Classes, Structure
from . import first_use
from .coder import Coder, Outcome

_ATTEMPTS = 4  # each in half the room of the one before
_WASTE = 1.25  # what an allocator reserves for each byte in use
_WORKSPACE = 2**27  # bytes, for cuDNN and cuBLAS


class Speedup:
    """It keeps no tensor between calls. Its `Unsupported` means: run the whole job without it."""

    def __init__(
        self, engine: Engine, model: nn.Module, read: Callable[[], Coder], *, decodes: bool
    ) -> None:
        """`read` describes the half as it is now, or raises `Unsupported`."""
        self.model, self.strips = model, 0  # of the latest call
        self._engine, self._read, self._decodes = engine, read, decodes
        self._known: tuple[Classes, Structure, Coder] | None = None
        self._verdicts: dict[Hashable, str | None] = {}

    def describe(self, host: Host) -> tuple[Structure, Coder]:
        if reason := rules_everything_out(host.device):
            raise Unsupported(reason)
        if self._known is None or self._known[0].changed() or self._known[1].changed():
            classes = Classes(host)
            other = getattr(self.model, "encoder" if self._decodes else "decoder", None)
            structure = Structure(self.model, host, classes, [other] if other else [])
            self._known = None
            if structure.problem is not None:
                raise Unsupported(structure.problem)
            self._known = classes, structure, self._read()
        return self._known[1:]

    def bytes_needed(self, host: Host, shape: Sequence[int], dtype: torch.dtype) -> float:
        """For one sample to run without strips."""
        structure, coder = self.describe(host)
        return coder.elements(shape) * dtype.itemsize * _WASTE + _overhead(structure, coder, dtype)

    @contextmanager
    def active(self, host: Host, *, measure: bool = True) -> Iterator[None]:
        """The model's own `decode` or `encode` is the fast one meanwhile."""
        structure, coder = self.describe(host)
        with Override(
            coder.part, coder.method, partial(self._call, host, structure, coder, measure)
        ):
            yield

    def _call(
        self,
        host: Host,
        structure: Structure,
        coder: Coder,
        measure: bool,
        eager: Callable[[Tensor], Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Tensor:
        x = args[0] if len(args) == 1 and not kwargs else None
        usual = type(x) is Tensor and x.ndim == 4 + coder.video and x.shape[1] == coder.channels
        if not (isinstance(x, Tensor) and usual and x.numel()):
            raise Unsupported("its input is not of the usual kind")
        run = partial(self._run, host, structure, coder)

        def fast(given: Tensor) -> Tensor:
            return run(given).result

        kind = (structure.key, x.dtype, x.device, coder.video and x.shape[2] > 1)
        self._once(kind, partial(first_use.check, coder, self._decodes, x, fast, eager))
        side = first_use.timed_side(coder, self._decodes, x)
        # If eager has no room, the question of speed does not arise.
        if measure and 3 * self.bytes_needed(host, x.shape, x.dtype) < host.free_memory():
            about = f"{structure.key[:16]}, {x.dtype}, side {side}{', frames' * kind[3]}"
            question = {**fingerprint.machine(x.device), "vae": about}
            arguments = coder, self._decodes, x, (fast, eager), self._engine.store, question
            self._once((kind, side), partial(first_use.race, *arguments))
        result, self.strips = run(x)
        counts = {"vae_calls": 1, "vae_strips": self.strips, "kernel_calls": len(coder.stages)}
        self._engine.status.count(counts)
        return result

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

    def _run(self, host: Host, structure: Structure, coder: Coder, x: Tensor) -> Outcome:
        convolutions = self._engine.convolutions(host.device)
        if isinstance(convolutions, str):
            raise Unsupported(convolutions)
        free = min(host.free_memory(), 2**60) - _overhead(structure, coder, x.dtype)
        room = max(int(free / _WASTE / x.element_size()), 1)
        for _ in range(_ATTEMPTS):
            try:
                with _giving_way():
                    return coder.run(coder.operations(convolutions.kernels, host, x.dtype), x, room)
            except OutOfRoom as error:
                reason = str(error)
            self._engine.release_all(host.device)
            host.reclaim(0)
            room = min(room, coder.elements(x.shape) * len(x)) // 2
        raise OutOfRoom(reason)


@contextmanager
def _giving_way() -> Iterator[None]:
    """Nobody else's code runs in here, so after any failure eager can start again."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfRoom("the faster way ran out of memory") from None
        raise Unsupported(f"the faster way failed ({summary(error)})") from None


def _overhead(structure: Structure, coder: Coder, dtype: torch.dtype) -> int:
    """The weights, a video's repacked copies of them, and the libraries' own needs."""
    weights = sum(slot.stored().numel() for slot in structure.slots) * dtype.itemsize
    return (1 + coder.video) * weights + _WORKSPACE
