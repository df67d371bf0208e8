"""What patterns ask of the node of a linear layer, and how they make several layers of one."""

from itertools import accumulate, pairwise
from typing import Any

from . import fx_nodes
from .fx_nodes import Node, aten, calls, insert, replace, value
from .marks import LINEAR

ALIGNMENT = 16  # channels


def is_plain(node: Any) -> bool:
    """In 16 bits, as the kernels want it, and with sizes that keep every row aligned."""
    if not calls(node, LINEAR):
        return False
    narrow = value(node).dtype.itemsize == 2 or value(node).device.type == "cpu"
    return narrow and is_aligned(node)


def is_aligned(linear: Node) -> bool:
    return all(type(size) is int and size % ALIGNMENT == 0 for size in value(linear.args[1]).shape)


def take_apart(linear: Node) -> bool:
    """Gives each piece of its result a layer of its own. False if it is not only ever split."""
    if (parts := fx_nodes.pieces(linear)) is None:
        return False
    widths = [value(parts[index]).shape[-1] for index in range(len(parts))]
    if any(type(width) is not int or width % ALIGNMENT for width in widths):
        return False

    body = next(node for node in linear.graph.nodes if node.op != "placeholder")

    def rows_of(whole: Node, first: int, last: int) -> Node:
        if not hasattr(whole, "meta") or value(whole).numel() == 1:  # such as one scale for all
            return whole
        # Ahead of all layers, since one of them may take the others along.
        place = body if whole.op == "placeholder" else whole.next
        rows = insert(place, aten.slice.Tensor, whole, 0, first, last)
        rows.meta["val"] = value(whole)[first:last]
        return rows

    x, *rest = linear.args
    ends = list(pairwise(accumulate(widths, initial=0)))
    weights = [[rows_of(whole, *both) for whole in rest] for both in ends]
    for index, part in sorted(parts.items()):
        replace(part, linear.target, x, *weights[index], before=linear)
    return True
