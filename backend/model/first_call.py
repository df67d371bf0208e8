"""Compares what a fast form of a block adds to its input with what the host's own block adds.

Whole results would not do: the input that a block passes on can drown a dropped bias or branch.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.errors import Unsupported, is_out_of_memory, summary
from ..torchutil import modules
from ..torchutil.arguments import Call
from ..torchutil.compare import Mismatch, unequal
from ..weights.formats import Packed, Weight

Block = Callable[[Call], object]

# Shares of what the block adds, by the coarsest type that it computes in. fp32 may mean TF32.
_TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 6e-3, torch.float32: 3e-3, torch.float64: 1e-6}
_ROUNDED_TOLERANCE = 0.1  # a last bit can flip an input's rounding to 8 bits or fewer
# Rounding errors cancel in a mean over tokens, and a lost bias or a wrong factor does not.
_SYSTEMATIC = 1 / 3
_SIGMAS = 3
_DOMINANT, _QUIETEST = 4, 1e-2  # an input's size over that of what is added, and its least RMS
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Overflow(Unsupported):
    """The host's own block overflows, so nothing is known of the fast form yet."""


class _Distance(NamedTuple):
    overall: float
    offset: float  # the part that all tokens share
    gain: float  # the part that is a multiple of what the block adds


def check(call: Call, fast: Block, own: Block, weights: Sequence[Weight]) -> None:
    """Raises `Mismatch`. Both run on copies, and what they write to those is compared too."""
    kinds = {x.dtype for x in (*call.tensors, *weights)}
    tolerance = max((_TOLERANCE[kind] for kind in kinds & _TOLERANCE.keys()), default=0.0)
    if any(isinstance(weight, Packed) and weight.rounds_input for weight in weights):
        tolerance = _ROUNDED_TOLERANCE
    compare = partial(_compare, fast=fast, own=partial(_or_unsupported, own), tolerance=tolerance)
    try:
        quieter = compare(call)
    except Overflow:  # if tame inputs overflow too, the run goes without the fast form
        call = call.with_tensors(list(map(_tamed, call.tensors)))
        quieter = compare(call)
    # Where an input drowns what is added to it, the sum's rounding would hide any fault.
    if quieter:
        scaled = (x * quieter[n] if n in quieter else x for n, x in enumerate(call.tensors))
        compare(call.with_tensors(list(scaled)))


def own_block(
    root: nn.Module, forward: Callable[..., Any], replaced: Mapping[nn.Module, nn.Module]
) -> Block:
    """The host's layers with the host's weights, apart from those that must not run twice."""

    def block(call: Call) -> Any:
        args, kwargs = call.rebuild()
        return (_likeness(root, replaced).forward if replaced else forward)(*args, **kwargs)

    return block


def _likeness(module: Any, replaced: Mapping[nn.Module, nn.Module]) -> Any:
    """Only the modules above a replaced one are copied."""
    if module is None or module in replaced:
        return replaced.get(module)
    given = modules.child_table(module)
    children = {name: _likeness(child, replaced) for name, child in given.items()}
    if all(children[name] is child for name, child in given.items()):
        return module
    own = {name: value for name, value in modules.attributes(module) if name != "forward"}
    return modules.assemble(type(module), own, dict(modules.weights(module)), children)


def _or_unsupported(block: Block, call: Call) -> object:
    try:
        return block(call)
    except Exception as error:
        if isinstance(error, Unsupported) or is_out_of_memory(error):
            raise
        raise Unsupported(f"it fails uncompiled too ({summary(error)})") from None


def _outcome(block: Block, call: Call) -> list[Tensor]:
    copies = call.with_tensors([tensor.clone() for tensor in call.tensors])
    return [*Call(block(copies)).tensors, *copies.tensors]


def _compare(call: Call, fast: Block, own: Block, tolerance: float) -> dict[int, float]:
    """Returns a factor for each input that is much larger than what the block adds to it."""
    expected, quieter = _outcome(own, call), {}
    nudged: list[Tensor] = []
    if not all(_is_finite(x) or any(_equal(x, given) for given in call.tensors) for x in expected):
        raise Overflow("its values overflow, so the faster way cannot be checked")
    differing = {position: got for position, got, _ in unequal(_outcome(fast, call), expected)}
    for position, wanted in enumerate(expected):
        if (source := _source(wanted, call.tensors)) is None and position not in differing:
            continue
        base = 0 if source is None else call.tensors[source]
        added, size = _norm(wanted - base), _norm(wanted)
        is_result = position < len(expected) - len(call.tensors)
        if source is not None and is_result and _DOMINANT * added < size:
            quieter[source] = min(max(added, _QUIETEST * math.sqrt(wanted.numel())) / size, 1.0)
        if position not in differing:
            continue
        distance = _distance(differing.pop(position) - base, wanted - base)
        limit = tolerance * added + torch.finfo(wanted.dtype).eps * size
        limits = [limit, _SYSTEMATIC * limit, _SYSTEMATIC * limit]
        if not _is_within(distance, limits):
            # Some blocks magnify rounding. Flipping the last bit of the inputs shows how much.
            moved = call.with_tensors(list(map(_nudged, call.tensors)))
            nudged = nudged or _outcome(own, moved)
            moved_base = 0 if source is None else moved.tensors[source]
            noise = _distance(nudged[position] - moved_base, wanted - base)
            if math.isfinite(sum(noise)):
                limits = [a + _SIGMAS * b for a, b in zip(limits, noise, strict=True)]
        if not _is_within(distance, limits):
            share = distance.overall / max(added, 1e-30)
            raise Mismatch(f"its effect differed from the uncompiled one by {share:.1%}")
    return quieter


def _source(result: Tensor, inputs: list[Tensor]) -> int | None:
    """The input that the block has added to, if any."""
    if not result.is_floating_point() or result.itemsize == 1 or not _is_finite(result):
        return None
    alike = (n for n, x in enumerate(inputs) if x.shape == result.shape and x.is_floating_point())
    distances = {n: _norm(result - inputs[n]) for n in alike}
    near = [n for n, distance in distances.items() if distance < _norm(result)]
    return min(near, key=distances.__getitem__, default=None)


def _distance(got: Tensor, wanted: Tensor) -> _Distance:
    """From the last two, what chance would leave in a mean is taken off."""
    error, count = torch.atleast_2d(got - wanted), wanted.numel()
    overall, size, offsets = _norm(error), _norm(wanted), []
    for channels in {error.ndim - 1, 1 if error.ndim > 3 else error.ndim - 1}:
        others = [dim for dim in range(error.ndim) if dim != channels]
        root = math.sqrt(count / error.shape[channels])
        offsets.append((_norm(error.sum(others, dtype=_wide(error))) - _SIGMAS * overall) / root)
    gain = abs(_norm(got) ** 2 - size**2 - overall**2) / max(2 * size, 1e-30)
    return _Distance(overall, max(0, *offsets), max(0, gain - _SIGMAS * overall / math.sqrt(count)))


def _is_within(distance: _Distance, limits: Iterable[float]) -> bool:
    return all(value <= limit for value, limit in zip(distance, limits, strict=True))


def _nudged(x: Tensor) -> Tensor:
    """With each last bit flipped, so that equal tokens stay equal."""
    if not x.is_floating_point() or x.itemsize not in _BITS:
        return x
    flipped = (x.view(_BITS[x.itemsize]) ^ 1).view(x.dtype)
    return torch.where(x.isfinite() & (x != 0), flipped, x)


def _tamed(x: Tensor) -> Tensor:
    """Finite, and between -1 and 1."""
    return x.nan_to_num().tanh() if x.is_floating_point() and x.itemsize > 1 else x


def _is_finite(x: Tensor) -> bool:
    """By its norm, since each other kind of kernel costs a process's first job a module's load."""
    return x.itemsize == 1 or not x.is_floating_point() or math.isfinite(_norm(x))


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=_wide(x)))
