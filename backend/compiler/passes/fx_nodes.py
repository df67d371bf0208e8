"""Reads and edits the nodes of a traced graph.

Sizes are compared as text, since comparing two symbols would add a guard.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ...ops import callouts

Node = Any  # an `fx.Node`, whose arguments can be anything; or None where a search fails
aten = torch.ops.aten
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)


def calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in targets


def value(node: Node) -> Any:
    """The fake tensor that it gave."""
    return node.meta["val"]


def alike(first: Node, second: Any) -> bool:
    """Whether the second is a tensor of the first's type and shape."""
    other = value(second) if isinstance(second, fx.Node) else None
    if not isinstance(other, torch.Tensor):
        return False
    return other.dtype == value(first).dtype and str(other.shape) == str(value(first).shape)


def read_sizes_from_inputs(graph: fx.Graph) -> None:
    """A trace takes a size from any tensor that has it, which would keep a replaced one alive."""
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    shapes = {node: getattr(node.meta.get("val"), "shape", ()) for node in inputs}
    known = {str(size): (node, dim) for node in inputs for dim, size in enumerate(shapes[node])}
    for node in graph.nodes:
        if calls(node, aten.sym_size.int):
            node.args = known.get(str(value(node)), node.args)


def viewed(node: Node) -> Node:
    """What it is a reshaped view of."""
    while calls(node, *_VIEWS):
        node = node.args[0]
    return node


def aliases(node: Node) -> bool:
    """Whether its result shares memory with its first argument."""
    schema = getattr(node.target, "_schema", None)
    declared = schema is not None and any(result.alias_info for result in schema.returns)
    return declared or calls(node, aten._unsafe_view.default)


def sole_user(node: Node) -> Node:
    users = [user for user in node.users if user.target is not aten.sym_size.int]
    return users[0] if len(users) == 1 else None


def is_gelu(node: Any, form: str) -> bool:
    return calls(node, aten.gelu.default) and node.kwargs.get("approximate", "none") == form


def argument(node: Node, position: int, default: Any) -> Any:
    return node.args[position] if position < len(node.args) else default


def pieces(node: Node) -> dict[int, Node] | None:
    """By their position, if the tensor is only ever split along its last dimension."""
    split, last = sole_user(node), value(node).ndim - 1
    if split is None or not calls(split, *SPLITS) or argument(split, 2, 0) not in (last, -1):
        return None
    found: dict[Any, Node] = {u.args[1]: u for u in split.users if calls(u, operator.getitem)}
    return found if len(found) == len(split.users) == len(value(split)) else None


def last_joined(node: Any) -> list[Node] | None:
    """The two tensors that it joins along their last dimension, if it does only that."""
    if not calls(node, aten.cat.default) or argument(node, 1, 0) not in (-1, value(node).ndim - 1):
        return None
    parts = list(node.args[0])
    alike = all(value(part).dtype == value(node).dtype for part in parts)
    return parts if len(parts) == 2 and alike and sole_user(node) else None


def origin(node: Node, swapped: bool = False) -> tuple[Node, bool]:
    """What it is a copy of, and whether dimensions 1 and 2 changed places on the way."""
    while True:
        if calls(node, aten.transpose.int) and set(node.args[1:]) == {1, 2}:
            swapped = not swapped
        elif not calls(node, *_COPIES):
            return node, swapped
        (node,) = node.all_input_nodes


def undisturbed(first: Node, last: Node) -> bool:
    """Whether nothing between them writes to a tensor, so that work can move across."""
    node = first
    while (node := node.next) is not last:
        if node.op == "root" or (node.op != "placeholder" and has_effect(node)):
            return False
    return True


def has_effect(node: Node) -> bool:
    return callouts.OPERATOR in str(node.target) or bool(node.is_impure())


def insert(before: Node, function: Callable[..., Any], *args: Any) -> Node:
    with before.graph.inserting_before(before):
        return before.graph.call_function(function, args)


def replace(node: Node, function: Callable[..., Any], *args: Any, before: Node = None) -> None:
    """The result must allow every view that the old one did, as a contiguous one mostly does."""
    new = insert(before or node, function, *args)
    new.meta["val"] = value(node)
    node.replace_all_uses_with(new)
