"""Turns a write that nothing else can see into a new tensor.

No pattern may move work across a write, and Inductor copies all of a tensor if a part is written.
"""

import operator
from typing import Any

from ...torchutil.arguments import dense_strides
from .fx_nodes import SPLITS, Node, aliases, alike, aten, calls, has_effect, value

_OUT_OF_PLACE = {
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.add_.Tensor: aten.add.Tensor,
    aten.addcmul_.default: aten.addcmul.default,
}
TARGETS = (*_OUT_OF_PLACE, aten.copy_.default)


def out_of_place(write: Node) -> None:
    """Later nodes already read the tensor through `write`."""
    target, *others = write.args
    if not ends_with(target, write):
        return
    if calls(write, aten.copy_.default):
        source = others[0]
        if alike(target, source) and ends_with(source, write) and _can_stand_for(source, target):
            write.replace_all_uses_with(source)
            write.graph.erase_node(write)
    elif value(target).is_contiguous() and all(_has_type(it, value(target).dtype) for it in others):
        write.target = _OUT_OF_PLACE[write.target]


def _has_type(operand: Node, dtype: Any) -> bool:
    return getattr(getattr(operand, "meta", {}).get("val"), "dtype", dtype) == dtype


def _can_stand_for(source: Node, target: Node) -> bool:
    """Whether it allows every view that the target does."""
    order = value(target).dim_order()
    return str(value(source).stride()) == str(tuple(dense_strides(value(target).shape, order)))


def ends_with(node: Node, last: Node) -> bool:
    """Whether the graph made the memory of this tensor, and nothing but `last` reads it later."""
    through = last
    while node.op == "call_function" and not has_effect(node):
        others = (user for user in node.users if user is not through)
        if not all(_only_reads(user, last) for user in others):
            return False
        if calls(node, operator.getitem):
            whole = node.args[0]
            if sum(user.args[1:] == node.args[1:] for user in whole.users) > 1:
                return False
            if not calls(whole, *SPLITS):  # whose other pieces lie elsewhere
                return not aliases(whole) and not has_effect(whole)
            through, node = whole, whole.args[0]
        elif aliases(node):
            through, node = node, node.args[0]
        else:
            return True
    return False


def _only_reads(user: Node, last: Node) -> bool:
    if calls(user, aten.sym_size.int):
        return True
    if aliases(user) or calls(user, operator.getitem):
        return not has_effect(user) and all(_only_reads(it, last) for it in user.users)
    return bool(user < last) and not has_effect(user)
