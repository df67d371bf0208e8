"""Notices that a tensor was written to or moved, without reading it or waiting for its device.

Version counters miss writes through `.data`, and inference tensors have none. So a watched storage
is marked as copy-on-write. Nothing shares it, so the first write only takes the mark off.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from . import list_writes

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
storage_id = torch._C._storage_address  # type: ignore[attr-defined]
#: Where a tensor's storage begins. `data_ptr` gives the right to write, and so takes the mark off.
storage_start = torch._C._data_address  # type: ignore[attr-defined]


def address(tensor: Tensor) -> int:
    start: int = storage_start(tensor)
    return start + int(tensor.storage_offset()) * tensor.itemsize


def storage_users(tensor: Tensor) -> int:
    """How many tensors share its storage, give or take a constant."""
    return int(torch._C._storage_Use_Count(storage_id(tensor)))


def unowned(tensor: Tensor) -> Tensor:
    """A dense tensor's memory on a storage of its own, which does not keep that memory."""
    with torch.inference_mode(False):
        make = torch._C._construct_storage_from_data_pointer
        storage = make(tensor.data_ptr(), tensor.device, tensor.nbytes)
        return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


class Unwritten:
    """Recognises a tensor's storage for as long as nothing writes to it, without keeping it."""

    def __init__(self, tensor: Tensor) -> None:
        self._mark, self._storage = _mark(tensor), storage_id(tensor)

    def holds_for(self, tensor: Tensor) -> bool:
        is_marked = self._mark is not None and not self._mark and _is_marked(tensor)
        return is_marked and bool(storage_id(tensor) == self._storage)


class TensorWatch:
    """Make it before the tensors are read."""

    def __init__(self, *, writes: Iterable[Tensor] = (), moves: Iterable[Any] = ()) -> None:
        """It notices writes to those of `writes` that pass `can_watch`, and other memory behind
        those of `moves`, which is all that assigning `.data` changes.
        """
        marks = [(tensor, _mark(tensor)) for tensor in writes if tensor.numel()]
        self._marks = [mark for _, mark in marks if mark is not None]
        self._marked = [tensor for tensor, mark in marks if mark is not None]
        placed = {id(tensor): tensor for tensor in moves}.values()
        plain = [tensor for tensor in placed if not _wraps(tensor)]
        questions: list[tuple[Callable[[Any], object], list[Any]]] = [
            (Tensor.stride, [tensor for tensor in self._marked if tensor.ndim > 1]),
            (storage_start, plain),
            (Tensor.storage_offset, [t for t in plain if t.nbytes < t.untyped_storage().nbytes()]),
            (_inner_start, [(t, t.__tensor_flatten__()[0][0]) for t in filter(_wraps, placed)]),
        ]
        self._answers = [(ask, some, list(map(ask, some))) for ask, some in questions if some]

    def changed(self) -> bool:
        for ask, some, answers in self._answers:
            if list(map(ask, some)) != answers:
                return True
        return not all(map(_is_marked, self._marked)) or any(self._marks)


def can_watch(tensor: Tensor) -> bool:
    """Not if torch does not own its memory, as with a mapped file or a NumPy array."""
    return not tensor.numel() or _mark(tensor) is not None


def _wraps(tensor: Any) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def _inner_start(place: tuple[Tensor, str]) -> object:
    """A tensor that only wraps others has no storage to ask."""
    return storage_start(getattr(*place))


class _Mark(list[bool]):
    """It is empty until its storage is marked anew, which must not hide a write from anybody."""


_marking = threading.Lock()
_marks: weakref.WeakValueDictionary[int, _Mark] = weakref.WeakValueDictionary()


def _mark(tensor: Tensor) -> _Mark | None:
    if _wraps(tensor):
        return None
    with _marking, suppress(RuntimeError):
        if not _is_marked(tensor):
            if not tensor.is_cpu:
                list_writes.reveal()
            _marks.pop(storage_id(tensor), _Mark()).append(True)
            torch._lazy_clone(tensor.detach())
        if _is_marked(tensor):
            return _marks.setdefault(storage_id(tensor), _Mark())
    return None
