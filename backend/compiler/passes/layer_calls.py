"""Keeps the calls of patched layers in a graph, in the order of the source.

To a compiler they are pure, so it would drop one whose result is unused, and swap two that do not
depend on each other. A patch may count its calls, draw random numbers or write to its input.
"""

import operator

import torch
from torch import fx

from ...ops.callouts import CALL_OUT_LAYER
from .fx_nodes import Node, aliases, aten, calls, sole_user, value

# Where one of these changes nothing, Inductor passes its input on.
_MAY_BE_DROPPED = (
    *(aten.clone.default, aten._to_copy.default, aten.cat.default),
    *(aten.repeat.default, aten.constant_pad_nd.default, operator.getitem),
)


def keep_in_order(graph: fx.Graph) -> None:
    """Each call gets a token from the one before, and the last token becomes an output."""
    token = None
    for node in [node for node in graph.nodes if calls(node, CALL_OUT_LAYER)]:
        site, tensors, numbers = node.args[:3]
        shared = [index for index, tensor in enumerate(tensors) if not _is_private(tensor)]
        node.args = site, tensors, numbers, shared, token
        with graph.inserting_after(node):
            token = graph.call_function(operator.getitem, (node, len(value(node)) - 1))
        token.meta["val"] = value(node)[-1]
    if token is not None:
        output: Node = graph.output_node()
        output.args = ([*output.args[0], token],)


def _is_private(node: Node) -> bool:
    """Whether nothing but its one user can see the memory of this tensor."""
    if node.op == "placeholder" or sole_user(node) is None:
        return False
    if calls(node, operator.getitem) and not aliases(node.args[0]):
        return True  # one of several fresh results
    if not (aliases(node) or calls(node, *_MAY_BE_DROPPED) or _is_neutral(node)):
        return True
    sources = (source for source in node.all_input_nodes if not calls(source, aten.sym_size.int))
    return all(_is_private(source) for source in sources if _holds_tensors(source))


def _is_neutral(node: Node) -> bool:
    """Such as a product with 1."""
    return any(type(argument) in (int, float) and argument in (0, 1) for argument in node.args[1:2])


def _holds_tensors(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
