"""Patterns that join the rounding of a layer's input to the norm or activation that makes it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ...kernels.quantised import rounding
from ...kernels.quantised.rounding import RowStep
from ...ops import feed_forward, fp8, int8
from . import fx_nodes, replacements
from .fx_nodes import Node, alike, aten, calls, insert, origin, replace, undisturbed, value
from .marks import RMS_NORM


class _Source(NamedTuple):
    """The nodes for the fields of `Rows`."""

    x: Node
    step: RowStep = RowStep.NOTHING
    factor: Node = None
    before: Node = None
    gain: Node = None
    shift: Node = None
    eps: float = 0.0


def fp8_linear(linear: Node) -> None:
    x, weight, scales, bias, input_scale = linear.args
    source, dtype = _activation(x, linear), value(weight).dtype
    if source is not None and source.step is RowStep.GELU and dtype == rounding.FP8:
        rows = insert(linear, replacements.quantised_gelu, source.x, source.before, input_scale)
    else:
        same = (u for u in x.users if calls(u, fp8.rounded) and u.args[1:] == (input_scale, dtype))
        known = next((user for user in same if undisturbed(user, linear)), None)
        rows = known or insert(linear, fp8.rounded, x, input_scale, dtype)
    replace(linear, fp8.multiplied, rows, weight, scales, bias, value(linear).dtype)


def int8_linear(first: Node, *, fold: bool) -> None:
    """Takes along the later layers on the same input, which is then rounded once."""
    if not first.users:  # an earlier layer took it along
        return
    x, _, _, bias, group = first.args

    def belongs(other: Node) -> bool:
        if not calls(other, int8.LINEAR) or not other.users or other.args[4] != group:
            return False
        ready = all(node.op == "placeholder" for node in other.all_input_nodes if node is not x)
        return ready and (other.args[3] is None) == (bias is None) and undisturbed(first, other)

    layers = [first, *(user for user in x.users if user is not first and belongs(user))]
    source = (fold and (_activation(x, first) or _norm(x, first))) or _Source(x)
    weights, scales, biases = ([n.args[i] for n in layers if n.args[i]] for i in (1, 2, 3))
    fused = insert(
        first, int8.FUSED, source.x, source.step.value, *source[2:], weights, scales, biases, group
    )
    for index, layer in enumerate(layers):
        replace(layer, operator.getitem, fused, index)


def join_feed_forward(last: Node) -> None:
    """A layer takes along those whose results only its activation reads."""
    x, step, factor, before, *_ = last.args
    if before or RowStep(step) not in (RowStep.GELU, RowStep.SWIGLU):
        return
    parts = [x, factor] if factor else [x]
    if not all(calls(part, operator.getitem) and len(part.users) == 1 for part in parts):
        return
    first = x.args[0]
    if set(first.users) != set(parts):
        return
    count = len(first.args[7]) if calls(first, int8.FUSED) else 0
    if calls(first, *fx_nodes.SPLITS) and calls(whole := first.args[0], operator.getitem):
        first = whole.args[0]
        is_alone = calls(first, int8.FUSED) and len(first.args[7]) == len(first.users) == 1
        count = len(fx_nodes.pieces(whole) or ()) if is_alone and len(whole.users) == 1 else 0
    order = [part.args[1] for part in parts]
    fits = sorted(order) == list(range(count)) and value(x).ndim > 1
    if fits and not any(first.args[2:4]) and undisturbed(first, last):
        last.target, last.args = feed_forward.OPERATOR, (*first.args, step, order, *last.args[7:])


def _activation(x: Node, linear: Node) -> _Source | None:
    *before, last = fx_nodes.last_joined(x) or [x]
    last, swapped = origin(last)
    found, start = None, last
    if fx_nodes.is_gelu(last, "tanh"):
        found = _Source(last.args[0], RowStep.GELU)
    elif calls(last, aten.mul.Tensor):
        for gate, factor in (last.args, last.args[::-1]):
            if calls(gate, aten.silu.default) and alike(gate, factor):
                found, start = _Source(gate.args[0], RowStep.SWIGLU, factor), gate
    if found is None or swapped or not undisturbed(start, linear):
        return None
    return found._replace(before=before[0] if before else None)


def _norm(x: Node, linear: Node) -> _Source | None:
    """A norm, then any number of gains and shifts that all tokens of a sample share."""

    def is_vector(node: Any) -> bool:
        shape = getattr(getattr(node, "meta", {}).get("val"), "shape", ())
        if not shape or str(shape[-1]) != str(value(x).shape[-1]):
            return False
        samples = len(shape) == value(x).ndim > 2
        return all(type(size) is int and size == 1 for size in shape[samples:-1])

    node = x
    steps: list[list[Node]] = []
    while (step := _affine(node, is_vector)) is not None:
        node, *vectors = step
        steps.insert(0, vectors)
    if calls(node, RMS_NORM):
        (given, gain, eps), kind, shift = node.args, RowStep.RMS_NORM, None
    elif calls(node, operator.getitem) and calls(node.args[0], aten.native_layer_norm.default):
        if node.args[1] != 0 or len((node := node.args[0]).args[1]) != 1:
            return None
        (given, _, gain, shift, eps), kind = node.args, RowStep.LAYER_NORM
    else:
        return None
    if not alike(x, given) or not undisturbed(node, linear):
        return None
    both = insert(linear, replacements.gain_and_shift, given, [[gain, shift], *steps])
    gain, shift = (insert(linear, operator.getitem, both, index) for index in (0, 1))
    return _Source(given, kind, gain=gain, shift=shift, eps=eps)


def _affine(node: Node, is_vector: Callable[[Any], bool]) -> tuple[Node, Node, Node] | None:
    """The tokens, the gain and the shift, if that is all that `node` applies."""
    if calls(node, aten.clone.default):
        return node.args[0], None, None
    if node.kwargs or not calls(node, aten.mul.Tensor, aten.add.Tensor, aten.addcmul.default):
        return None
    *shift, first, second = node.args
    for tokens, vector in ((first, second), (second, first)):
        if alike(node, tokens) and all(map(is_vector, [vector, *shift])):
            if calls(node, aten.add.Tensor):
                return tokens, None, vector
            return tokens, vector, shift[0] if shift else None
    return None
