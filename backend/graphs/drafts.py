"""Learns from a step that runs without graphs which calls form a range.

A call joins the range before it if each of its inputs was there when that range began, or is a
result of the range, and nothing has written to it since. What is learnt is only a forecast:
`replay.py` checks all of it again.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..torchutil.arguments import Call, Form, form_of_tensor, is_dense
from ..torchutil.writes import Unwritten, storage_id

# All results of a range need memory at once, and the next range can use it again.
_MOST_BYTES = 64 * 2**20

Site = tuple[int, Hashable]  # a unit's number, and which part of it
Place = tuple[Site, int]  # and which of its inputs


class Launch(NamedTuple):
    """One call of a unit's fast form: a function of tensors, and of weights that stay in place."""

    site: Site
    #: Its code, then what else decides which kernels it launches, apart from the weights.
    kind: tuple[Hashable, Hashable]
    function: Callable[..., Any]
    written: Sequence[int] = ()  # the inputs that it writes to
    #: If it has callouts: the globals of its compiled code.
    scopes: Sequence[dict[str, Any]] = ()


class Wire(NamedTuple):
    """An input of a member, as a view of one of the range's values."""

    value: int
    offset: int
    form: Form


@dataclass(eq=False)
class Member:
    """A launch within a range. It refers to no weight."""

    site: Site
    kind: Hashable
    weights: Hashable  # where they are
    wires: list[Wire]
    #: For each input that it writes to, the value that has its new contents.
    written: dict[int, int]
    template: Any
    #: For each tensor of its result, a value, or `~index` if it returns that input.
    results: list[int]


@dataclass(eq=False)
class Draft:
    """Its values are the tensors that it is given and those that its members make, numbered."""

    launches: list[Launch] = field(default_factory=list)
    members: list[Member] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)  # of the values
    given: dict[int, Place] = field(default_factory=dict)  # by value: where the step shows it


class _Value(NamedTuple):
    number: int
    offset: int
    size: int


class Learner:
    """For one step."""

    def __init__(self, drafts: dict[Hashable, Draft]) -> None:
        self._drafts, self._draft, self._bytes = drafts, Draft(), 0
        #: Both by storage: the values of the draft, and that nothing has written since we saw it.
        self._values: dict[int, _Value] = {}
        self._marks: dict[int, Unwritten] = {}
        self._made: list[tuple[Site, weakref.ref[Tensor]]] = []

    def run(
        self,
        launch: Launch,
        inputs: Sequence[Tensor],
        weights: Hashable,
        earlier: Callable[[Tensor, Site], Place | None],
        *,
        may_follow: bool,
    ) -> Any:
        """`earlier` finds where a tensor was an input before the first call at a site."""
        places = self._join(inputs, earlier) if may_follow else None
        if places is None:
            self.close()
            places = {index: (launch.site, index) for index in range(len(inputs))}
        wires = []
        for index, tensor in enumerate(inputs):
            if index in places:
                self._draft.given[self._add(tensor)] = places[index]
            value = self._values[storage_id(tensor)]
            offset = int(tensor.storage_offset()) - value.offset
            wires.append(Wire(value.number, offset, form_of_tensor(tensor)))
        draft, self._draft = self._draft, Draft()  # it is lost if the call fails
        result = launch.function(*inputs)
        made = Call(result)
        if not made.hidden and all(map(is_dense, made.tensors)):
            self._draft = draft
            self._note(launch, inputs, weights, wires, made)
        if launch.written:  # a replay's result is then copied back, and is no value of the range
            self.close()
        return result

    def close(self) -> None:
        if members := self._draft.members:
            self._drafts[members[0].site, members[0].kind] = self._draft
        self._draft, self._bytes, self._values = Draft(), 0, {}

    def kept(self) -> set[Site]:
        """Those with a result that is still in use."""
        return {site for site, result in self._made if result() is not None}

    def _join(
        self, inputs: Sequence[Tensor], earlier: Callable[[Tensor, Site], Place | None]
    ) -> dict[int, Place] | None:
        """Where the step shows the inputs that the draft lacks. None if it has to end."""
        if not self._draft.members or self._bytes > _MOST_BYTES:
            return None
        places = {}
        for index, tensor in enumerate(inputs):
            storage, offset = storage_id(tensor), int(tensor.storage_offset())
            if (mark := self._marks.get(storage)) is not None and not mark.holds_for(tensor):
                return None
            if (value := self._values.get(storage)) is None:
                if (place := earlier(tensor, self._draft.members[0].site)) is None:
                    return None
                places[index] = place
            elif not (
                value.offset <= offset <= value.offset + value.size - tensor.numel()
                and tensor.dtype == self._draft.forms[value.number][2]
            ):
                return None
        return places

    def _note(
        self, launch: Launch, inputs: Sequence[Tensor], weights: Hashable, wires: Any, made: Call
    ) -> None:
        written = {index: self._add(inputs[index]) for index in launch.written}
        results = []
        for tensor in made.tensors:
            same = next((n for n, given in enumerate(inputs) if _is_same(tensor, given)), None)
            results.append(self._add(tensor) if same is None else ~same)
            self._bytes += tensor.nbytes
            self._made.append((launch.site, weakref.ref(tensor)))
        for tensor in (*inputs, *made.tensors):  # a launch takes the mark off all that it reads
            self._marks[storage_id(tensor)] = Unwritten(tensor)
        self._draft.launches.append(launch)
        self._draft.members.append(
            Member(launch.site, launch.kind, weights, wires, written, made.template, results)
        )

    def _add(self, tensor: Tensor) -> int:
        number = len(self._draft.forms)
        self._draft.forms.append(form_of_tensor(tensor))
        value = _Value(number, int(tensor.storage_offset()), tensor.numel())
        self._values[storage_id(tensor)] = value
        return number


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.is_set_to(second)
