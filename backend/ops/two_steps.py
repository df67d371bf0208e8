"""Calls a library in two steps, between which compiled code can free the inputs of the first.

A step's function is named as "module:name". What the first returns travels to the second on a small
tensor, the ticket.
"""

import json
from collections.abc import Sequence
from pkgutil import resolve_name

from torch import Tensor

from .library import define


def _begin(function: str, tensors: Sequence[Tensor], settings: str) -> Tensor:
    ticket = tensors[0].new_empty(1)
    vars(ticket)["result"] = resolve_name(function)(*tensors, **json.loads(settings))
    return ticket


def _finish(function: str, ticket: Tensor, shape: Sequence[int]) -> Tensor:
    result: Tensor = resolve_name(function)(vars(ticket).pop("result"))
    return result.contiguous()


BEGIN = define(
    "begin(str function, Tensor[] tensors, str settings) -> Tensor",
    _begin,
    lambda _, tensors, __: tensors[0].new_empty(1),
)
#: Its result has `shape`, and the type of the first step's first tensor.
FINISH = define(
    "finish(str function, Tensor ticket, SymInt[] shape) -> Tensor",
    _finish,
    lambda _, ticket, shape: ticket.new_empty(shape),
)
