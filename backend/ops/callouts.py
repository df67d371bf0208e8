"""Splits a region around Python that cannot be compiled: a patch, or another pack's layer.

The trace sees one opaque operator there. Compiled code calls it, and it calls the Python. The
code depends on where the calls are, not on what they do, so all patches of a kind share it.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import Unsupported, is_out_of_memory
from ..base.override import Override, together
from ..torchutil.arguments import Arguments, Call, fill
from .library import Holding, define
from .option_edits import Edit, Tables

Results = tuple[Any, ...]
Forms = list[tuple[torch.dtype, Any] | None]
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
    #: All options that the block asks for, if its code is known. The callout may leave it others.
    options_read: frozenset[str] | None = field(default=None, kw_only=True)

    def __call__(self, *args: Any) -> Results:
        exchange = _current.get()
        return self.function(*args) if exchange is None else exchange.call(self, args)

    def overrides(self, exchange: "Exchange") -> Iterable[Override]:
        """What leads the block's own Python to the exchange, if no stand-in does."""
        return ()


class Exchange:
    """The callouts of one call of a block. No patch runs twice, whoever finishes the call."""

    is_rehearsal = False
    is_in_callout = _has_stand_ins = False
    #: The block's arguments: from the model, for compiled code, and rebuilt from those by `finish`.
    given: Any = None
    prepared: Any = None
    taken: Any = None

    def __init__(self, callouts: Iterable[Callout] = ()) -> None:
        self.callouts = {callout.name: callout for callout in callouts}
        self.answers: dict[int, Results | Exception] = {}
        self.answered = 0  # calls from compiled code
        #: By the number of a call: what it did to the block's options. That has been taken back.
        self.edits: dict[int, list[Edit]] = {}
        self._count = 0

    def add(self, callout: Callout) -> Callout:
        """One that the block reaches through a stand-in among its prepared arguments."""
        if callout.name in self.callouts:
            raise Unsupported(f"it is given {callout.name} twice")
        self._has_stand_ins = True
        self.callouts[callout.name] = callout
        return callout

    def close(self) -> None:
        """Callouts tend to refer back to it, and that cycle would keep their results in VRAM."""
        self.callouts.clear()
        self.answers.clear()
        self.edits.clear()
        self.given = self.prepared = self.taken = None

    def active(self) -> AbstractContextManager[None]:
        return Holding(_current, self)

    def serving(self, given: Arguments, prepared: Arguments) -> AbstractContextManager[None]:
        """For as long as compiled code runs."""
        self.given, self.prepared = given, prepared
        return self.active()

    def finish(self, forward: Callable[..., Any], given: Arguments, prepared: Arguments) -> Any:
        """Runs the block's own Python, which takes over what compiled code was already told."""
        if not self.answers:
            return forward(*given[0], **given[1])
        args, kwargs = given
        if self._has_stand_ins:
            args, kwargs = self.taken = Call(prepared).rebuild()
        with self.serving(given, prepared), self.intercepting():
            return forward(*args, **kwargs)

    def intercepting(self) -> AbstractContextManager[None]:
        return together([o for callout in self.callouts.values() for o in callout.overrides(self)])

    def call(self, callout: Callout, args: Sequence[Any]) -> Results:
        """From the block's own Python."""
        answer = self.answers.pop(number := self._number(callout), None)
        if isinstance(answer, Exception):
            raise answer
        tables = Tables(self.taken and self.given)
        if answer is None:
            outer, self.is_in_callout = self.is_in_callout, True
            try:
                answer = callout.function(*args)
            finally:
                self.is_in_callout = outer
        for edit in self.edits.pop(number, ()):
            edit.apply(self.given)
        for edit in tables.edits():
            edit.apply(self.taken)
        return answer

    def answer(self, callout: Callout, number: int, args: Sequence[Any]) -> Results:
        """From compiled code."""
        self.answered += 1
        tables = Tables(None if callout.repeatable else self.given, callout.options_read)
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
        if edits := [edit for edit in tables.edits() if edit.matters(self.prepared)]:
            self.edits[number] = edits
            for edit in edits:  # eager starts the block again, and must not see it before this call
                edit.inverse().apply(self.given)
        return results

    def next_number(self) -> int:
        """Counts calls in the order of the source. Compiled code may make them in another."""
        self._count += 1
        return self._count

    def _number(self, callout: Callout) -> int:
        return -1 if callout.repeatable else self.next_number()


class _Rehearsal(Exchange):
    is_rehearsal = True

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
        results = iter(torch.ops.warmstart.call_out(encode(site), call.tensors, numbers))
        return tuple(None if result is None else next(results) for result in expected)


_current: ContextVar[Exchange | None] = ContextVar("warmstart_exchange", default=None)


def current() -> Exchange:
    if (exchange := _current.get()) is None:
        raise RuntimeError("split code was called from outside its block")
    return exchange


@contextmanager
def tracing(arguments: Arguments = ((), {})) -> Iterator[None]:
    """`arguments` are the very objects that the twin is called with."""
    try:
        with _Trace().serving(arguments, arguments):
            yield
    except AssertionError as error:
        if "device='meta'" not in str(error):  # a twin has those for weights that it is not lent
            raise
        raise Unsupported("it computes with the weight of a patched layer") from None


@contextmanager
def rehearsing() -> Iterator[None]:
    """Nobody else's code runs, so a block may be called for a check."""
    real = _current.get() or Exchange()
    rehearsal, stand_ins = _Rehearsal(real.callouts.values()), Call(real.prepared).rebuild()
    with rehearsal.serving(stand_ins, real.prepared), rehearsal.intercepting():
        yield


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


def encode(site: dict[str, Any]) -> str:
    return json.dumps(site, default=_encode)


def _encode(value: object) -> dict[str, str]:
    if not isinstance(value, torch.dtype):
        raise Unsupported(f"it gives a patch a {type(value).__name__}")
    return {"dtype": str(value).removeprefix("torch.")}


@functools.lru_cache(maxsize=1024)
def decode(site: str) -> Any:
    return json.loads(site, object_hook=lambda d: getattr(torch, d["dtype"]) if "dtype" in d else d)


def forms_of(site: Any, numbers: Iterator[Any]) -> Forms:
    return [r and (r[0], tuple(next(numbers) for _ in range(r[1]))) for r in site["results"]]


def have_forms(results: Iterable[Any], forms: Forms, device: torch.device) -> bool:
    return forms == [
        (r.dtype, r.shape) if type(r) is Tensor and r.device == device else r is not None or None
        for r in results
    ]


def owned(results: Iterable[Tensor | None], arguments: Iterable[Tensor]) -> list[Tensor]:
    """An operator's results may share memory neither with its arguments nor with each other."""
    taken, own = {tensor.untyped_storage().data_ptr() for tensor in arguments}, []
    for tensor in (result.contiguous() for result in results if result is not None):
        storage = tensor.untyped_storage().data_ptr()
        own.append(tensor.clone() if storage in taken or tensor.data_ptr() % _ALIGNMENT else tensor)
        taken.add(storage)
    return own


def call_out(text: str, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    site, exchange, remaining = decode(text), current(), iter(numbers)
    forms, callout = forms_of(site, remaining), exchange.callouts[site["name"]]
    args = fill(site["arguments"], tensors, hidden=remaining)
    results = exchange.answer(callout, site["number"], args)
    if exchange.edits:
        raise Unsupported(f"{callout.name} changes the options of its block")
    if not have_forms(results, forms, tensors[0].device):
        raise Diverged(f"{callout.name} changes the shape or type of a tensor")
    return owned(results, tensors)


def results_like(text: str, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    forms = filter(None, forms_of(decode(text), iter(numbers)))
    return [tensors[0].new_empty(shape, dtype=dtype) for dtype, shape in forms]


define("call_out(str site, Tensor[] tensors, SymInt[] numbers) -> Tensor[]", call_out, results_like)


def _call_out_layer(
    text: str, tensors: list[Tensor], numbers: list[int], shared: list[int], after: Tensor | None
) -> list[Tensor]:
    """The last result is the next call's `after`, which keeps the two in order."""
    site, exchange = decode(text), current()
    callout: Any = exchange.callouts[site["name"]]  # a `LayerCallout`
    return [*callout.respond(exchange, site, tensors, numbers, shared), tensors[0].new_empty(1)]


def _layer_like(text: str, tensors: list[Tensor], numbers: list[Any], *_: object) -> list[Tensor]:
    return [*results_like(text, tensors, numbers), tensors[0].new_empty(1)]


CALL_OUT_LAYER = define(
    "call_out_layer(str site, Tensor[] tensors, SymInt[] numbers, int[] shared, Tensor? after)"
    " -> Tensor[]",
    _call_out_layer,
    _layer_like,
)
