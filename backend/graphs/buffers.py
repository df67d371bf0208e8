"""Runs compiled code so that every tensor that it makes has the same address in each pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..base.errors import Unsupported
from ..ops import callouts
from ..torchutil.writes import storage_id


class Stop(NamedTuple):
    """A callout, with the tensors that its results belong in."""

    site: str
    arguments: list[Tensor]
    numbers: list[int]
    results: list[Tensor]


AtCallout = Callable[[Stop], None]


class Buffers:
    """The first pass allocates them. Later ones are given them again, in the same order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[Tensor] = []
        self._position, self._passes = 0, 0
        self.bytes = 0

    @contextmanager
    def serving(self, scopes: Sequence[dict[str, Any]], at_callout: AtCallout) -> Iterator[None]:
        """`scopes` are the globals of Inductor's wrappers, whose allocator bypasses dispatch."""

        def allocate(size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
            return torch.empty_strided(size, stride, dtype=dtype, device=self._device)

        name = f"empty_strided_{self._device.type}"
        saved = [scope[name] for scope in scopes]
        self._position, self._passes = 0, self._passes + 1
        try:
            for scope in scopes:
                scope[name] = allocate
            with _Serving(self, at_callout):
                yield
        finally:
            for scope, original in zip(scopes, saved, strict=True):
                scope[name] = original

    def take(self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self._passes == 1:
            self._tensors.append(
                torch.empty_strided(size, stride, dtype=dtype, device=self._device)
            )
            self.bytes += self._tensors[-1].untyped_storage().nbytes()
        found = self._tensors[self._position : self._position + 1]
        self._position += 1
        if [(t.shape, t.stride(), t.dtype) for t in found] != [(tuple(size), tuple(stride), dtype)]:
            raise Unsupported("its code does not make the same tensors each time")
        return found[0]


class _Serving(TorchDispatchMode):
    def __init__(self, buffers: Buffers, at_callout: AtCallout) -> None:
        super().__init__()
        self._buffers, self._at_callout = buffers, at_callout

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.empty_strided.default:
            return self._buffers.take(args[0], args[1], kwargs["dtype"])
        if func is torch.ops.warmstart.call_out.default:
            site, tensors, numbers = args
            forms = callouts.results_like(site, [tensors[0].to("meta")], numbers)
            results = [self._buffers.take(t.shape, t.stride(), t.dtype) for t in forms]
            self._at_callout(Stop(site, tensors, numbers, results))
            return results
        given = {
            storage_id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)
        }

        def keep(tensor: Tensor) -> Tensor:
            if storage_id(tensor) in given:
                return tensor
            return self._buffers.take(tensor.shape, tensor.stride(), tensor.dtype).copy_(tensor)

        return tree_map_only(Tensor, keep, func(*args, **kwargs))
