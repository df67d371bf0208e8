"""Makes a callout of a layer that other code has hooked, or of which it replaced a method.

The layer and all below it are left to the host, weights included. A trace learns the form of its
result from a twin without the patch, and a check calls the real layer without the patch.
"""

import base64
import functools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..base.errors import NoCode, Unsupported
from ..base.override import Override, is_replaced
from ..torchutil import fakes, modules
from ..torchutil.arguments import Call, Hidden, fill, in_words
from ..torchutil.values import SCALARS
from . import callouts
from .callouts import CALL_OUT_LAYER, Callout, Diverged, Exchange, Results
from .option_edits import is_edited, value_at

#: The indices and keys that lead to a value from the block's arguments.
Place = Sequence[int | str]
# A callout takes about 0.3 ms of Python, in which a card of 200 TFLOPS does this much. The launches
# that compiled code saves pay for the first few.
_OPERATIONS_A_CALL, _FREE = 6e10, 2
_A_TENSOR = in_words(("tensor", 0))


def entries(module: nn.Module) -> list[str]:
    """The methods through which a block can come to other code on this module."""
    names = (name for name in vars(module) if callable(getattr(type(module), name, None)))
    return sorted({modules.CALL, "forward", *(n for n in names if is_replaced(module, n))})


def _unpatched(module: nn.Module, method: str, args: Any, kwargs: Any) -> Any:
    name = "forward" if method == modules.CALL else method
    return getattr(type(module), name)(module, *args, **kwargs)


class Block(Protocol):
    """The rest of the block, as it was compiled."""

    def changed(self) -> bool: ...

    def only_fetches(self, module: nn.Module) -> bool:
        """Whether all that was patched in is the host's way to bring the module its weights."""


@dataclass(frozen=True)
class LayerCallout(Callout):
    """Its functions take a method's name and the path of its module, and then the arguments.

    They return the result, and a list for what eager must do to its own arguments if it takes over.
    """

    layer: Any = None
    block: Any = None  # a `Block`

    @classmethod
    def of(cls, name: str, layer: nn.Module, block: Block) -> "LayerCallout":
        def run(method: str, path: str, args: Any, kwargs: Any) -> Results:
            return getattr(layer.get_submodule(path), method)(*args, **kwargs), []

        def like(method: str, path: str, args: Any, kwargs: Any) -> Results:
            return _unpatched(layer.get_submodule(path), method, args, kwargs), []

        return cls(name, run, like, False, layer, block)

    def respond(
        self, exchange: Exchange, site: Any, tensors: list[Tensor], numbers: list[int],
        shared: list[int],
    ) -> list[Tensor]:  # fmt: skip
        """To compiled code, of which other parts read the `shared` tensors too."""
        remaining = iter(numbers)
        forms = callouts.forms_of(site, remaining)
        hidden: list[Any] = [
            next(remaining) if at is None else _find(exchange, at) for at in site["given"]
        ]
        pairs = zip(site["given"], hidden, strict=True)
        tables = [(at, it, it.copy()) for at, it in pairs if type(it) in (dict, list)]
        copies = {index: modules.counted_copy(tensors[index]) for index in shared}
        counts = [(copy, modules.count_of_writes(copy)) for copy in copies.values()]
        given = [copies.get(index, tensor) for index, tensor in enumerate(tensors)]
        arguments = fill(_template(site["arguments"]), given, hidden=hidden)

        result, effects = exchange.answer(self, site["number"], (*site["method"], *arguments))

        written = [copy for copy, count in counts if modules.count_of_writes(copy) != count]
        for copy in written:
            order = [id(tensor) for tensor in Call(arguments).tensors]
            effects.append(functools.partial(_write, order.index(id(copy)), copy))
        for at, now, before in tables:
            if _is_edited(exchange, at, now, before):
                # Eager starts the block again, and must not see the change before this call.
                effects.append(functools.partial(_refill, now, now.copy()))
                _refill(now, before)
        if written:
            raise Diverged(f"{self.name} writes to an input that the block uses elsewhere")
        if effects or exchange.edits:
            raise Unsupported(f"{self.name} changes the options of its block")
        if not exchange.is_rehearsal and self.block.changed():
            raise Unsupported(f"{self.name} changes the rest of its block")
        nest, results = (_A_TENSOR, [result]) if type(result) is Tensor else _taken_apart(result)
        if nest != site["nest"] or not callouts.have_forms(results, forms, tensors[0].device):
            raise Diverged(f"{self.name} changes the shape or type of its result")
        return callouts.owned(results, tensors)

    def overrides(self, exchange: Exchange) -> Iterator[Override]:
        for module in self.layer.modules():
            for method in entries(module):
                yield Override(
                    module, method, functools.partial(self._call, exchange, module, method)
                )

    def _call(
        self, exchange: Exchange, module: nn.Module, method: str,
        original: Callable[..., Any], args: Any, kwargs: Any,
    ) -> Any:  # fmt: skip
        if exchange.is_rehearsal and not self.block.only_fetches(module):
            return _unpatched(module, method, args, kwargs)
        if exchange.is_rehearsal or exchange.is_in_callout:
            return original(*args, **kwargs)
        if exchange.taken is not None:
            found = functools.partial(_find, exchange)
            args, kwargs = _replacing((args, kwargs), _places(exchange.taken), found)

        def run() -> Results:
            return original(*args, **kwargs), []

        result, effects = exchange.call(Callout(self.name, run, run), ())
        for effect in effects:
            effect((args, kwargs))
        return result


def require_a_gain(calls: Iterable[Callout], size: int, inputs: Sequence[Tensor]) -> None:
    """Raises `NoCode` if a GPU would wait for the Python around a block's patched layers."""
    if (count := sum(isinstance(callout, LayerCallout) for callout in calls)) > _FREE:
        tokens = max((x.shape[:-1].numel() for x in inputs[:2]), default=0)
        if 2 * size * tokens < (count - _FREE) * _OPERATIONS_A_CALL:
            reason = f"other code patches {count} of its layers, so it is quicker uncompiled"
            raise NoCode(reason, for_now=True)


class Diversion:
    """Takes the place of one method in the twin of a patched layer, or of one below it."""

    def __init__(self, name: str, module: nn.Module, method: str, path: str) -> None:
        self._name, self._module, self._method, self._path = name, module, method, path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        exchange = callouts.current()
        if exchange.is_rehearsal:
            return _unpatched(self._module, self._method, args, kwargs)
        places = _places(exchange.given)
        call = Call(
            _replacing((args, kwargs), places, lambda place: Hidden("given", _Given(place)))
        )
        if not call.tensors:
            raise Unsupported(f"it gives {self._name} no tensor")
        sources = [self._source(hidden, places) for hidden in call.hidden]
        ints = [hidden.value for hidden in call.hidden if type(hidden.value) is torch.SymInt]
        expected = self._expected(args, kwargs)
        site = {
            "name": self._name,
            "number": exchange.next_number(),
            "method": [self._method, self._path],
            "arguments": self._encode(call.template),
            "given": sources,
            "nest": in_words(expected.template),
            "results": [[tensor.dtype, tensor.ndim] for tensor in expected.tensors],
        }
        # A size that only the unrecorded call worked out would have no node in the graph.
        known = {str(n): n for n in (*ints, *(n for x in call.tensors for n in x.shape))}
        sizes = [known.get(str(n), n) for tensor in expected.tensors for n in tensor.shape]
        results = CALL_OUT_LAYER(callouts.encode(site), call.tensors, [*sizes, *ints], [], None)
        return expected.with_tensors(results[:-1]).rebuild()

    def _source(self, hidden: Hidden, places: dict[int, Place]) -> Place | None:
        """None for a size, which compiled code works out."""
        if type(hidden.value) is _Given:
            return hidden.value.place
        if type(hidden.value) is not torch.SymInt and id(hidden.value) not in places:
            raise Unsupported(f"it gives {self._name} {hidden.name}")
        return places.get(id(hidden.value))

    def _expected(self, args: Any, kwargs: Any) -> Call:
        call = Call((args, kwargs))
        like = next((x for x in call.tensors if x.is_floating_point()), call.tensors[0])
        with fakes.unrecorded(), callouts.rehearsing(), fakes.with_weights(self._module, like):
            expected = Call(_unpatched(self._module, self._method, args, kwargs))
        if expected.hidden:
            raise Unsupported(f"{self._name} returns more than tensors and plain values")
        return expected

    def _encode(self, template: object) -> str:
        """It can hold classes, dtypes and members of enums."""
        try:
            return base64.b64encode(pickle.dumps(template)).decode()
        except (pickle.PicklingError, AttributeError, TypeError):
            raise Unsupported(f"it gives {self._name} a value that has no name") from None


class ShapeOnly(nn.Module):
    """The twin of a layer that is never traced, below a patched one or patched itself."""

    out_features: int | None

    def forward(self, x: Tensor) -> Tensor:
        return x.new_empty(*x.shape[:-1], self.out_features or x.shape[-1])


class _Given:
    def __init__(self, place: Place) -> None:
        self.place = place


def _places(value: Any, place: Place = ()) -> dict[int, Place]:
    """By id, the block's arguments that a patch must get as the model gave them.

    Those are its dictionaries, its lists without tensors, and what a trace cannot look into.
    """
    kind = type(value)
    if kind in SCALARS or issubclass(kind, Tensor | torch.SymInt):
        return {}
    if kind not in (dict, list, tuple):
        return {} if Call(value).tensors else {id(value): place}
    is_whole = kind is dict or (kind is list and not Call(value).tensors)
    found = {id(value): place} if is_whole and len(place) > 1 else {}
    for key, item in value.items() if kind is dict else enumerate(value):
        if type(key) in (int, str):
            found = _places(item, (*place, key)) | found
    return found


def _replacing(value: Any, places: dict[int, Place], find: Callable[[Place], object]) -> Any:
    kind = type(value)
    if id(value) in places:
        if kind is dict and Call(value).tensors:  # compiled code may hold other values for them
            raise Unsupported("it gives a patched layer a dictionary of tensors")
        return find(places[id(value)])
    if kind is dict:
        # A host leaves its patches out of the options that compiled code takes.
        if any(len(places.get(id(item), ())) > 2 and places[id(item)][-1] == key
               for key, item in value.items()):  # fmt: skip
            raise Unsupported("it gives a patched layer a copy of its options")
        return {key: _replacing(item, places, find) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(_replacing(item, places, find) for item in value)
    return value


def _find(exchange: Exchange, place: Place) -> Any:
    with suppress(LookupError, TypeError):
        return value_at(exchange.given, place)
    return value_at(Call(exchange.prepared).rebuild(), place)  # the host has added it


@functools.lru_cache(maxsize=1024)
def _template(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


def _write(index: int, value: Tensor, arguments: object) -> None:
    Call(arguments).tensors[index].copy_(value)


def _refill(table: Any, contents: Any, _: object = None) -> None:
    table.clear()
    (table.extend if type(table) is list else table.update)(contents)


def _taken_apart(result: object) -> tuple[str, list[Tensor]]:
    call = Call(result)
    return in_words(call.template), call.tensors


def _is_edited(exchange: Exchange, at: Place, now: Any, before: Any) -> bool:
    """Whether a patch changed what compiled code may have built in."""
    if type(now) is list:
        return len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True))
    return is_edited(now, before, lambda: value_at(exchange.prepared, at))
