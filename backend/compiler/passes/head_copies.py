"""Gives attention its inputs where they lie, without the copies that a model makes."""

import operator

from ...ops.fused import ROPE
from ..size_guards import meaning
from . import replacements, writes
from .fx_nodes import SPLITS, Node, aliases, aten, calls, insert, replace, undisturbed, value

_ALIGNMENT = 8  # elements, at which the kernels want each head to begin
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_REORDERINGS = (aten.transpose.int, aten.permute.default, aten.unsqueeze.default)


def without_copies(attend: Node) -> None:
    """The kernels take any strides, and share each key head among a group of query heads."""
    q, *found = (_uncopied(node, attend) for node in attend.args[:3])
    # The result is laid out like the query, and the next layer wants whole tokens.
    if q[1] == 1 and meaning(value(q[0]).stride(1)) == meaning(value(q[0]).shape[3]):
        attend.update_arg(0, q[0])
    for position, (node, repeats) in enumerate(found, 1):
        if repeats == 1 or found[0][1] == found[1][1]:
            attend.update_arg(position, node)


def rotate_in_place(attend: Node) -> None:
    """Where the values keep one product alive, its queries and keys need no other memory."""
    for rope in attend.args[:2]:
        while calls(rope, *_REORDERINGS, aten.select.int) and len(rope.users) == 1:
            rope = rope.args[0]
        if not calls(rope, ROPE) or len(rope.users) != 1:
            continue
        (x, *others), *rest = rope.args
        if others or "val" not in x.meta or _whole(x) is not _whole(attend.args[2]):
            continue
        has_whole_tokens = [*map(meaning, value(x).stride()[2:])] == [meaning(value(x).shape[3]), 1]
        if has_whole_tokens and _is_aligned(x) and writes.ends_with(x, rope):
            replace(rope, replacements.rotated_in_place, x, *rest)


def _whole(node: Node) -> Node:
    """The tensor that it is a view or a piece of."""
    while aliases(node) or (calls(node, operator.getitem) and calls(node.args[0], *SPLITS)):
        node = node.args[0]
    return node


def _uncopied(heads: Node, attend: Node) -> tuple[Node, int]:
    """The same heads from before their copy, and how often the copy holds each."""
    node, steps = heads, list[Node]()
    while calls(node, *_REORDERINGS):
        steps.insert(0, node)
        node = node.args[0]
    source, repeats = (node.args[0], 1) if calls(node, aten.clone.default) else _repeated(node)
    if source is None or not _is_aligned(source) or not undisturbed(source, attend):
        return heads, 1
    result, like = source, value(source)
    for step in steps:
        result = insert(attend, step.target, result, *step.args[1:])
        like = step.target(like, *step.args[1:])
    wanted = [*value(heads).shape]
    wanted[1] //= repeats
    if str(list(like.shape)) != str(wanted) or meaning(like.stride(3)) != 1:
        return heads, 1
    result.meta["val"] = like
    return result, repeats


def _repeated(node: Node) -> tuple[Node, int]:
    """The tensor whose slices along one dimension it holds, and how many times each in a row."""
    if not calls(node, *_RESHAPES):
        return None, 1
    copy = node.args[0]
    spread = copy.args[0] if calls(copy, aten.clone.default) else copy
    if not calls(spread, aten.repeat.default, aten.expand.default):
        return None, 1
    if not calls(single := spread.args[0], aten.unsqueeze.default):
        return None, 1
    source, dim = single.args[0], single.args[1] % value(single).ndim
    repeats, sizes = meaning(value(spread).shape[dim]), list(value(source).shape)
    if not isinstance(repeats, int) or not dim:
        return None, 1
    apart = [*sizes[:dim], repeats, *sizes[dim:]]
    sizes[dim - 1] *= repeats
    fits = str([list(value(it).shape) for it in (spread, node)]) == str([apart, sizes])
    return (source if fits else None), repeats


def _is_aligned(node: Node) -> bool:
    like = value(node)
    steps = (like.storage_offset(), *like.stride()[:-1])
    return all(meaning(step % _ALIGNMENT) == 0 for step in steps)
