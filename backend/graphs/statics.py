"""The tensors that graphs read and write, which keep their addresses. Graphs share them."""

import weakref
from collections.abc import Collection, Hashable

import torch
from torch import Tensor

from ..torchutil.arguments import Form
from ..torchutil.writes import storage_start, storage_users, unowned


class Output:
    """A block's result, which the model reads where the graph wrote it.

    Nothing is written there again until the model has let go of it.
    """

    def __init__(self, form: Form) -> None:
        self.form, self._owner = form, _empty(form)
        self.target = unowned(self._owner)  # for the graph, so that it counts as no user
        self._storage = self._owner.untyped_storage()  # it would count, once anybody had asked
        self._unused = self._state()
        self.site: Hashable = None  # whose result it holds

    def hand_out(self, site: Hashable) -> Tensor:
        self.site = site
        return self._owner.detach()

    def copy(self) -> Tensor:
        return _empty(self.form).copy_(self.target)

    def is_free(self) -> bool:
        return self._state() == self._unused

    def _state(self) -> tuple[int, int]:
        return storage_users(self._owner), storage_start(self._owner)


class Statics:
    """Each lasts for as long as a graph has it."""

    def __init__(self) -> None:
        self._by_position = weakref.WeakValueDictionary[Hashable, Tensor]()
        self._outputs = weakref.WeakSet[Output]()
        #: The sites whose results the model has kept for too long. They hand out copies.
        self.kept: set[Hashable] = set()

    @property
    def bytes(self) -> int:
        tensors = (*self._by_position.values(), *(output.target for output in self._outputs))
        return sum(tensor.nbytes for tensor in tensors)

    def at(self, position: int, form: Form) -> Tensor:
        """For what is copied in just before a replay, or out just after it."""
        if (static := self._by_position.get((position, form))) is None:
            static = self._by_position[position, form] = _empty(form)
        return static

    def output(self, form: Form, taken: Collection[object]) -> Output:
        free = (it for it in self._outputs if it.form == form and it.is_free() and it not in taken)
        self._outputs.add(output := next(free, None) or Output(form))
        return output


def _empty(form: Form) -> Tensor:
    sizes, strides, dtype, device = form
    with torch.inference_mode(False):  # so that writes are counted, and any run can use it
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)
