"""Finds rotary embeddings that a model spells out, and the RMS norms before them.

Inductor has no code for complex numbers, and slow code for writes to every other channel.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.fused import ROPE
from .fx_nodes import (
    Node,
    alike,
    argument,
    aten,
    calls,
    insert,
    replace,
    sole_user,
    undisturbed,
    value,
)
from .marks import RMS_NORM


def matrices(cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = torch.broadcast_tensors(cos, sin)
    entries = torch.stack([cos, -sin, sin, cos], -1).float()
    return entries.view(*[1] * (4 - cos.ndim), *cos.shape, 2, 2)


def complex_matrices(turns: Tensor) -> Tensor:
    return matrices(*torch.view_as_real(turns).unbind(-1))


def by_complex_product(real: Node) -> None:
    """Pairs of channels become complex numbers, which are multiplied by their turns."""
    product, result = real.args[0], sole_user(real)
    if not calls(product, aten.mul.Tensor) or not calls(result, aten.view.default):
        return
    numbers, turns = product.args
    if not calls(numbers, aten.view_as_complex.default):
        return
    x = _before_pairs(numbers.args[0])
    if x is None or not alike(x, result) or not _has_type(turns, torch.complex64):
        return
    if calls(narrowed := sole_user(result), aten._to_copy.default) and alike(narrowed, _uncast(x)):
        x, result = _uncast(x), narrowed
    if _turns_fit(x, turns) and undisturbed(x, result) and undisturbed(turns, result):
        _rotate(result, x, _derived(result, complex_matrices, turns))


def by_strided_writes(out: Node) -> None:
    """The even and the odd channels of an empty tensor are each given their half of the result."""
    x, writes = out.args[0], [_write_to(out, start) for start in (0, 1)]
    if None in writes or not alike(out, x):
        return
    even, odd = (write.args[1] for write in writes)
    if (
        not (calls(even, aten.sub.Tensor) and calls(odd, aten.add.Tensor))
        or even.kwargs
        or odd.kwargs
    ):
        return
    products = [*even.args, *odd.args]
    if not all(calls(product, aten.mul.Tensor) for product in products):
        return
    (first, cos), (second, sin), *others = (product.args for product in products)
    if others != [(first, sin), (second, cos)] or not _are_halves(x, first, second):
        return
    readers = [user for user in out.users if user not in (write.args[0] for write in writes)]
    is_in_order = all(writes[0] < writes[1] < reader for reader in readers)
    if not (is_in_order and _turns_fit(x, cos) and _turns_fit(x, sin)):
        return
    quiet = all(undisturbed(node, writes[0]) for node in (x, cos, sin)) and undisturbed(*writes)
    if quiet and value(odd).is_floating_point() and value(out).is_contiguous():
        after = writes[1].next
        for write in writes:
            target = write.args[0]
            out.graph.erase_node(write)
            out.graph.erase_node(target)
        _rotate(out, x, _derived(after, matrices, cos, sin), before=after)


def join(joined: Node) -> None:
    """The text and the image are rotated apart, and then put in one row."""
    ropes = joined.args[0]
    if argument(joined, 1, 0) != 1 or not all(calls(r, ROPE) and sole_user(r) for r in ropes):
        return
    forms = set()
    for rope in ropes:
        parts, weights, _, turns, halves = rope.args
        if len(parts) > 1 or weights or "val" not in turns.meta or not undisturbed(rope, joined):
            return
        samples, tokens, *rest = map(str, value(turns).shape)
        if tokens != str(value(rope).shape[1]) or value(rope).dtype != value(joined).dtype:
            return
        forms.add((samples, *rest, value(turns).dtype, halves))
    if len(forms) == 1:
        x = _derived(joined, aten.cat.default, [rope.args[0][0] for rope in ropes], 1)
        turns = _derived(joined, aten.cat.default, [rope.args[3] for rope in ropes], 1)
        replace(joined, ROPE, [x], [], 0.0, turns, ropes[0].args[4])


def _rotate(result: Node, x: Node, turns: Node, before: Node = None) -> None:
    replace(result, ROPE, [_marked_norm(x)], [], 0.0, turns, False, before=before)


def _marked_norm(node: Node) -> Node:
    """If it is `x * rsqrt(mean(x²) + eps) * weight`, then that as one node. Otherwise itself."""
    if not calls(node, aten.mul.Tensor) or not calls(
        scaled := _uncast(node.args[0]), aten.mul.Tensor
    ):
        return node
    weight, x, inverse = node.args[1], _uncast(scaled.args[0]), scaled.args[1]
    steps = []
    for target in (aten.rsqrt.default, aten.add.Tensor, aten.mean.dim, aten.pow.Tensor_Scalar):
        if not calls(inverse, target) or inverse.kwargs:
            return node
        steps.append(inverse.args[1:])
        inverse = inverse.args[0]
    _, (eps,), mean, power = steps
    is_norm = _uncast(inverse) is x and (mean, power) == (([-1], True), (2,)) and type(eps) is float
    if not (is_norm and alike(node, x) and isinstance(weight, fx.Node) and undisturbed(x, node)):
        return node
    if str(value(weight).shape) != str(value(x).shape[-1:]):
        return node
    norm = insert(node, RMS_NORM, x, weight, eps)
    norm.meta["val"] = value(node)
    return norm


def _uncast(node: Any) -> Node:
    """What it is a copy of in another floating type, if it is one."""
    is_cast = calls(node, aten._to_copy.default) and set(node.kwargs) == {"dtype"}
    return node.args[0] if is_cast and value(node.args[0]).is_floating_point() else node


def _has_type(node: Any, dtype: torch.dtype) -> bool:
    return isinstance(node, fx.Node) and getattr(value(node), "dtype", None) == dtype


def _before_pairs(pairs: Node) -> Node:
    """The (samples, tokens, heads, channels) that it splits into pairs of neighbours."""
    if not calls(pairs, aten.view.default) or value(x := pairs.args[0]).ndim != 4:
        return None
    *outer, _, two = map(str, value(pairs).shape)
    is_split = outer == list(map(str, value(x).shape[:3])) and two == "2"
    # The kernel has a form for each count of heads and of channels.
    return x if is_split and all(str(size).isdigit() for size in value(x).shape[2:]) else None


def _turns_fit(x: Node, turns: Any) -> bool:
    """Whether there is one for each pair, which all heads may share."""
    if not isinstance(turns, fx.Node) or not 0 < value(turns).ndim <= 4:
        return False
    *outer, pairs = value(turns).shape
    needed = map(str, reversed(value(x).shape[:3]))
    shared = all(
        str(have) in ("1", need) for have, need in zip(reversed(outer), needed, strict=False)
    )
    return shared and 2 * int(pairs) == int(value(x).shape[3])  # the product has that guard anyway


def _write_to(out: Node, start: int) -> Node:
    for part in (user for user in out.users if calls(user, aten.slice.Tensor)):
        is_every_other = part.args[1:3] == (3, start) and argument(part, 4, 1) == 2
        if (
            is_every_other
            and len(part.users) == 1
            and calls(write := sole_user(part), aten.copy_.default)
        ):
            is_whole = str(value(part).shape[3] * 2) == str(value(out).shape[3])
            return write if is_whole and write.args[0] is part and not write.users else None
    return None


def _are_halves(x: Node, first: Any, second: Any) -> bool:
    if not (calls(first, operator.getitem) and calls(second, operator.getitem)):
        return False
    both = first.args[0]
    if (first.args, second.args) != ((both, 0), (both, 1)) or not calls(both, aten.unbind.int):
        return False
    return argument(both, 1, 0) in (-1, 4) and _before_pairs(both.args[0]) is x


def _derived(before: Node, function: Callable[..., Any], *args: Any) -> Node:
    node = insert(before, function, *args)
    node.meta["val"] = function(*fx.node.map_arg(args, value))
    return node
