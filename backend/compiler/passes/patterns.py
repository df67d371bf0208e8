"""Finds layers that run faster together. Each pattern is given every node of one kind."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import fx

from ...base.options import Options
from ...kernels import reference
from ...ops import attention, fp8, fused, int8
from ...torchutil import devices
from . import fx_nodes, head_copies, quantised, replacements, rotations, writes
from .fx_nodes import Node, aten, calls, insert, origin, replace, sole_user, undisturbed, value
from .marks import LINEAR, PLAIN, RMS_NORM

_ALIGNMENT = 16  # channels


def chosen(options: Options, device: torch.device) -> tuple[str, ...]:
    """The names of the patterns that serve here. On a CPU they run their references."""
    return tuple(filter(options.uses, _available(device, options.uses("kernels"))))


@functools.cache
def _available(device: torch.device, with_kernels: bool) -> list[str]:
    if device.type != "cpu" and not devices.is_nvidia(device):
        return []
    # Only there was our matrix product measured to beat cuBLAS's.
    hopper = device.type == "cpu" or torch.cuda.get_device_capability(device) == (9, 0)
    own = ["int8", "rope", *["geglu"] * hopper] if with_kernels else []
    return ["gelu", "norms", "qkv", "sums", *own]


def fuse(graph: fx.Graph, names: Collection[str]) -> None:
    fx_nodes.read_sizes_from_inputs(graph)
    for node in [node for node in graph.nodes if calls(node, *writes.TARGETS)]:
        writes.out_of_place(node)
    for name, target, pattern in _PATTERNS:
        if name is None or name in names:
            for node in [node for node in graph.nodes if node.target is target]:
                pattern(node)
            graph.eliminate_dead_code(fx_nodes.has_effect)
    plain: dict[Any, Callable[..., Any]] = dict(PLAIN)
    if "rope" not in names:
        plain[fused.ROPE] = reference.rope
    for node in graph.nodes:
        node.target = plain.get(node.target, node.target)


def _is_plain_linear(node: Any) -> bool:
    """In 16 bits, as the kernels want it, and with sizes that keep every row aligned."""
    if not calls(node, LINEAR):
        return False
    result, weight = value(node), value(node.args[1])
    narrow = result.dtype.itemsize == 2 or result.device.type == "cpu"
    return narrow and all(type(size) is int and size % _ALIGNMENT == 0 for size in weight.shape)


def _norm_without_casts(norm: Node) -> None:
    """The mark computes in fp32 anyway, and other patterns can then see what it is given."""
    widened, narrowed = norm.args[0], sole_user(norm)
    if not all(calls(cast, aten._to_copy.default) for cast in (widened, narrowed)):
        return
    x = widened.args[0]
    is_wide = value(norm).dtype == torch.float32
    if is_wide and fx_nodes.alike(narrowed, x) and undisturbed(widened, narrowed):
        replace(narrowed, RMS_NORM, x, *norm.args[1:])


def _geglu(linear: Node) -> None:
    """A layer whose halves gate each other becomes our product, which gates before it writes."""
    halves = fx_nodes.pieces(linear) if _is_plain_linear(linear) and linear.args[2] else None
    if halves is None or len(halves) != 2 or not fx_nodes.is_gelu(sole_user(halves[1]), "none"):
        return
    product, widths = sole_user(halves[0]), {str(value(half).shape[-1]) for half in halves.values()}
    if not calls(product, aten.mul.Tensor) or sole_user(sole_user(halves[1])) is not product:
        return
    aligned = len(value(linear.args[1])) % (2 * _ALIGNMENT) == 0
    if aligned and len(widths) == 1 and undisturbed(linear, product):
        replace(product, fused.GEGLU, *linear.args)


def _split_off_gelu(linear: Node) -> None:
    """Flux makes queries, keys, values and the input of its GELU in one product."""
    parts = fx_nodes.pieces(linear) if _is_plain_linear(linear) and linear.args[2] else None
    if parts is None or not any(fx_nodes.is_gelu(sole_user(p), "tanh") for p in parts.values()):
        return
    widths = [value(parts[index]).shape[-1] for index in range(len(parts))]
    if any(type(width) is not int or width % _ALIGNMENT for width in widths):
        return
    x, *whole = linear.args
    for index, part in parts.items():
        first, last = sum(widths[:index]), sum(widths[: index + 1])
        weight, bias = (insert(linear, aten.slice.Tensor, w, 0, first, last) for w in whole)
        weight.meta["val"] = value(whole[0])[first:last]
        replace(part, LINEAR, x, weight, bias, before=linear)


def _gelu(linear: Node) -> None:
    """cuBLAS applies the tanh form in its epilogue."""
    gelu = sole_user(linear)
    if _is_plain_linear(linear) and linear.args[2] and fx_nodes.is_gelu(gelu, "tanh"):
        replace(gelu, fused.LINEAR_GELU, *linear.args, before=linear)


def _skip_concatenation(linear: Node) -> None:
    x, weight, bias = linear.args
    parts = fx_nodes.last_joined(x) if _is_plain_linear(linear) else None
    if parts is not None and undisturbed(x, linear):
        replace(linear, replacements.linear_of_both, *parts, weight, bias)


def _last_residual(linear: Node) -> None:
    """Inductor joins the other residual sums to the norms that follow them."""
    total = sole_user(linear)
    if not _is_plain_linear(linear) or not calls(total, aten.add.Tensor) or total.kwargs:
        return
    skips = [node for node in total.all_input_nodes if node is not linear]
    if len(skips) != 1 or [user.op for user in total.users] != ["output"]:
        return
    if fx_nodes.alike(linear, skips[0]) and undisturbed(linear, total):
        replace(total, replacements.add_linear, skips[0], *linear.args)


def _projection(heads: Node) -> Node:
    """The linear layer without a bias whose result, in heads, this is."""
    view, swapped = origin(heads)
    linear = fx_nodes.viewed(view)
    if not swapped or not _is_plain_linear(linear) or linear.args[2] or not sole_user(linear):
        return None
    same_tokens = str(value(linear).shape[:-1]) == str(value(view).shape[:2])
    return linear if same_tokens else None


def _qkv(attend: Node) -> None:
    """Attention takes its three layers along, which are one product if they lie side by side."""
    *inputs, mask, causal, scale = attend.args
    linears = list(filter(None, map(_projection, inputs)))
    if mask is not None or causal or len(linears) != 3:
        return
    (x, context, other), weights = ([linear.args[i] for linear in linears] for i in (0, 1))
    counts = {str(value(heads).shape[1::2]) for heads in inputs}
    if context is other and len(counts) == 1 and all(undisturbed(n, attend) for n in linears):
        heads = value(inputs[0]).shape[1]
        if type(heads) is int:
            context = None if context is x else context
            replace(attend, fused.PROJECT_AND_ATTEND, x, context, weights, heads, scale)


def _normed_parts(node: Node, swapped: bool) -> Iterator[tuple[Node, bool, Node] | None]:
    """For each part of a row of tokens: what was normed, if its heads come first, and the norm."""
    node, swapped = origin(node, swapped)
    if calls(node, aten.cat.default) and fx_nodes.argument(node, 1, 0) == 1 + swapped:
        for part in node.args[0]:
            yield from _normed_parts(part, swapped)
    elif calls(node, RMS_NORM):
        yield node, swapped, node
    elif (
        calls(node, aten.view.default)
        and not swapped
        and calls(norm := fx_nodes.viewed(node), RMS_NORM)
    ):
        across_heads = str(value(norm).shape[:-1]) == str(value(node).shape[:2])
        yield (node, False, norm) if across_heads else None
    else:
        yield None


def _norm_into_rope(rope: Node) -> None:
    """One kernel norms the text and the image, joins them and rotates them."""
    (x, *more), weights, _, matrices, halves = rope.args
    found = [] if more or weights else list(_normed_parts(x, False))
    parts = list(filter(None, found))
    if not parts or len(parts) != len(found) or len({norm.args[2] for *_, norm in parts}) != 1:
        return
    dtype = value(rope).dtype
    if not all(undisturbed(norm, rope) and value(norm).dtype == dtype for *_, norm in parts):
        return
    inputs = []
    for node, swapped, norm in parts:
        raw = norm.args[0]
        if node is not norm:
            raw = insert(rope, aten.reshape.default, raw, node.args[1])
        elif undisturbed(origin(raw)[0], rope):
            raw, swapped = origin(raw, swapped)
        inputs.append(insert(rope, aten.transpose.int, raw, 1, 2) if swapped else raw)
    rope.args = inputs, [norm.args[1] for *_, norm in parts], parts[0][2].args[2], matrices, halves


#: The name that `WARMSTART_DISABLE` knows it by, the nodes that it is given, and the pattern.
_PATTERNS: list[tuple[str | None, Any, Callable[[Node], None]]] = [
    (None, RMS_NORM, _norm_without_casts),
    ("rope", aten.view_as_real.default, rotations.by_complex_product),
    ("rope", aten.empty_like.default, rotations.by_strided_writes),
    ("rope", aten.cat.default, rotations.join),
    (None, fp8.LINEAR, quantised.fp8_linear),
    ("int8", int8.LINEAR, functools.partial(quantised.int8_linear, fold=True)),
    (None, int8.LINEAR, functools.partial(quantised.int8_linear, fold=False)),
    ("int8", int8.FUSED, quantised.join_feed_forward),
    ("geglu", LINEAR, _geglu),
    ("gelu", LINEAR, _split_off_gelu),
    ("gelu", LINEAR, _gelu),
    ("sums", LINEAR, _skip_concatenation),
    ("sums", LINEAR, _last_residual),
    ("qkv", attention.OPERATOR, _qkv),
    ("rope", fused.ROPE, _norm_into_rope),
    ("qkv", attention.OPERATOR, head_copies.without_copies),
    ("rope", attention.OPERATOR, head_copies.rotate_in_place),  # last: no other sees its write
]
