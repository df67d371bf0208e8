"""Splits a region around Python that cannot be compiled: a patch, or another pack's layer.

The trace sees one opaque operator there. Compiled code calls it, and it calls the Python. The
code depends on where the calls are, not on what they do, so all patches of a kind share it.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import Unsupported, is_out_of_memory
from ..torchutil.arguments import Arguments, Call, fill
from .library import Holding, define

Results = tuple[Any, ...]
OPERATOR = "warmstart.call_out"
_ALIGNMENT = 16  # bytes; compiled kernels count on it


class Diverged(Unsupported):
    """A callout's results are not what the code was compiled for, so eager must finish the call."""


@dataclass(frozen=True)
class Callout:
    """Both functions take tensors and plain values, and return a tuple of tensors and Nones."""

    name: str
    function: Callable[..., Results]
    #: Has no side effect, and gives results of the usual shapes. Traces and checks call it instead.
    like: Callable[..., Results]
    repeatable: bool = False

    def __call__(self, *args: Any) -> Results:
        exchange = _current.get()
        return self.function(*args) if exchange is None else exchange.call(self, args)


class Exchange:
    """The callouts of one call of a block. No patch runs twice, whoever finishes the call."""

    def __init__(self, callouts: Iterable[Callout] = ()) -> None:
        self.callouts = {callout.name: callout for callout in callouts}
        self.answers: dict[int, Results | Exception] = {}
        self.answered = 0  # calls from compiled code
        self._count = 0

    def add(self, callout: Callout) -> Callout:
        self.callouts[callout.name] = callout
        return callout

    def close(self) -> None:
        """Callouts tend to refer back to it, and that cycle would keep their results in VRAM."""
        self.callouts.clear()
        self.answers.clear()

    def active(self) -> AbstractContextManager[None]:
        return Holding(_current, self)

    def serving(self, given: Arguments, prepared: Arguments) -> AbstractContextManager[None]:
        """For compiled code, with the block's arguments as the model gave them and as it takes."""
        return self.active()

    def finish(self, forward: Callable[..., Any], given: Arguments, prepared: Arguments) -> Any:
        """Runs the block's own Python, which takes over what compiled code was already told."""
        if not self.answers:
            return forward(*given[0], **given[1])
        args, kwargs = Call(prepared).rebuild()
        with self.active():
            return forward(*args, **kwargs)

    def call(self, callout: Callout, args: Sequence[Any]) -> Results:
        """From the block's own Python, which takes over what compiled code was already told."""
        answer = self.answers.pop(self._number(callout), None)
        if isinstance(answer, Exception):
            raise answer
        return callout.function(*args) if answer is None else answer

    def answer(self, callout: Callout, number: int, args: Sequence[Any]) -> Results:
        """From compiled code."""
        self.answered += 1
        try:
            results = callout.function(*args)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if not callout.repeatable:
                self.answers[number] = error
            raise Diverged(f"{callout.name} failed") from None
        if not callout.repeatable:
            self.answers[number] = results
        return results

    def _number(self, callout: Callout) -> int:
        """Counts calls in the order of the source. Compiled code may make them in another."""
        if callout.repeatable:
            return -1
        self._count += 1
        return self._count


class _Rehearsal(Exchange):
    def call(self, callout: Callout, args: Sequence[Any]) -> Results:
        return callout.like(*args)

    def answer(self, callout: Callout, number: int, args: Sequence[Any]) -> Results:
        return callout.like(*args)


class _Trace(Exchange):
    def call(self, callout: Callout, args: Sequence[Any]) -> Results:
        call, expected = Call(args), callout.like(*args)
        for hidden in call.hidden:
            if type(hidden.value) is not torch.SymInt:
                raise Unsupported(f"it gives {callout.name} {hidden.name}")
        sizes = [size for result in expected if result is not None for size in result.shape]
        site = {
            "name": callout.name,
            "number": self._number(callout),
            "arguments": call.template,
            "results": [None if r is None else [r.dtype, r.ndim] for r in expected],
        }
        numbers = [*sizes, *(hidden.value for hidden in call.hidden)]
        text = json.dumps(site, default=_encode)
        results = iter(torch.ops.warmstart.call_out(text, call.tensors, numbers))
        return tuple(None if result is None else next(results) for result in expected)


_current: ContextVar[Exchange | None] = ContextVar("warmstart_exchange", default=None)


def tracing(arguments: Arguments = ((), {})) -> AbstractContextManager[None]:
    return _Trace().active()


def rehearsing() -> AbstractContextManager[None]:
    """Nobody else's code runs, so a block may be called for a check."""
    exchange = _current.get()
    return _Rehearsal(exchange.callouts.values() if exchange else ()).active()


class OpaqueLinear(nn.Module):
    """Takes the place, in a twin, of a linear layer that only the host can run."""

    def __init__(self, callout: Callout, layer: nn.Module) -> None:
        super().__init__()
        self.callout = callout
        # A host may look at a layer's weight, and go around the layer for some classes of it.
        if type(getattr(layer, "weight", None)) in (Tensor, nn.Parameter):
            self.weight = None

    def forward(self, x: Tensor) -> Any:
        return self.callout(x)[0]


def linear_callout(name: str, layer: Any) -> Callout:
    def like(x: Tensor) -> Results:
        width, out = x.shape[-1], getattr(layer, "out_features", None) or x.shape[-1]
        if width > out:  # every input still counts, so that a check sees them all
            x = x[..., : width // out * out].unflatten(-1, (-1, out)).mean(-2)
        return (torch.cat([x] * math.ceil(out / x.shape[-1]), -1)[..., :out].contiguous(),)

    return Callout(name, lambda x: (layer(x),), like, repeatable=True)


def _encode(value: object) -> dict[str, str]:
    if not isinstance(value, torch.dtype):
        raise Unsupported(f"it gives a patch a {type(value).__name__}")
    return {"dtype": str(value).removeprefix("torch.")}


@functools.lru_cache(maxsize=1024)
def _decode(site: str) -> Any:
    return json.loads(site, object_hook=lambda d: getattr(torch, d["dtype"]) if "dtype" in d else d)


def _forms(site: Any, numbers: Iterator[Any]) -> list[tuple[torch.dtype, Any] | None]:
    return [r and (r[0], tuple(next(numbers) for _ in range(r[1]))) for r in site["results"]]


def call_out(text: str, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    site, exchange, remaining = _decode(text), _current.get(), iter(numbers)
    if exchange is None:
        raise RuntimeError("split code was called from outside its block")
    forms, callout = _forms(site, remaining), exchange.callouts[site["name"]]
    args = fill(site["arguments"], tensors, hidden=remaining)
    results = exchange.answer(callout, site["number"], args)
    device = tensors[0].device
    found = [
        (r.dtype, r.shape) if type(r) is Tensor and r.device == device else r is not None or None
        for r in results
    ]
    if found != forms:
        raise Diverged(f"{callout.name} changes the shape or type of a tensor")
    # An operator's results may share memory neither with its arguments nor with each other.
    taken, owned = {tensor.untyped_storage().data_ptr() for tensor in tensors}, []
    for tensor in (result.contiguous() for result in results if result is not None):
        storage = tensor.untyped_storage().data_ptr()
        owned.append(
            tensor.clone() if storage in taken or tensor.data_ptr() % _ALIGNMENT else tensor
        )
        taken.add(storage)
    return owned


def results_like(text: str, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    forms = filter(None, _forms(_decode(text), iter(numbers)))
    return [tensors[0].new_empty(shape, dtype=dtype) for dtype, shape in forms]


define("call_out(str site, Tensor[] tensors, SymInt[] numbers) -> Tensor[]", call_out, results_like)
