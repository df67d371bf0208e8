"""Has the product of a SwiGLU's two layers gate before it writes, which halves what it writes."""

import operator

from ...ops import int8
from . import fx_nodes, layers, replacements
from .fx_nodes import Node, calls, replace, sole_user, undisturbed, value


def swiglu(product: Node) -> None:
    """The two may be halves of one layer, and Flux 2 makes its queries in that layer too."""
    if (pair := fx_nodes.swiglu_inputs(product)) is None:
        return
    silu = sole_user(pair[0])
    if silu is None or sole_user(silu) is not product or sole_user(pair[1]) is not product:
        return
    first, second = map(_layer, pair)
    if first is None or second is None:
        return
    if not undisturbed(min(first, second), product):
        return
    if first is second and first not in pair:
        if layers.take_apart(first):
            swiglu(product)
    elif (first, second) == pair and _differ_only_in_weights(first, second):
        replace(product, replacements.swiglu, *pair)  # the pattern for int8 takes it from here


def _layer(node: Node) -> Node:
    """The int8 layer whose result this is, or is a piece of."""
    while calls(node, operator.getitem) and calls(node.args[0], *fx_nodes.SPLITS):
        node = node.args[0].args[0]
    return node if calls(node, int8.LINEAR) and layers.is_aligned(node) else None


def _differ_only_in_weights(first: Node, second: Node) -> bool:
    def form(argument: object) -> object:
        return str(value(argument).shape) if hasattr(argument, "meta") else argument

    forms = [list(map(form, layer.args[1:])) for layer in (first, second)]
    return first.args[0] is second.args[0] and forms[0] == forms[1]
