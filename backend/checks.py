"""Compares a fast path's first result with eager's."""

from collections.abc import Callable

import torch
from torch import Tensor

from .errors import Unsupported, is_out_of_memory, summary
from .signature import Call

# Relative error of one block. Rounding stays ten times below these; a wrong result is far above.
_TOLERANCE = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 5e-3, torch.float64: 1e-6}
_ROUNDED_TOLERANCE = 0.2  # a last bit can flip an input's rounding to 8 bits or fewer


class Mismatch(Unsupported):
    pass


def check_on_copies(
    call: Call,
    fast: Callable[[Call], object],
    eager: Callable[[Call], object],
    *,
    rounded: bool = False,
) -> bool:
    """Run both on copies of the inputs, and compare results and what became of the inputs."""

    def outcome(function: Callable[[Call], object]) -> object:
        copies = call.with_tensors([tensor.clone() for tensor in call.tensors])
        return Call(function(copies)).tensors, copies.tensors

    try:
        expected = outcome(eager)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Unsupported(f"it fails uncompiled too ({summary(error)})") from None
    return compare(outcome(fast), expected, _ROUNDED_TOLERANCE if rounded else None)


def compare(result: object, expected: object, tolerance: float | None = None) -> bool:
    """Raises `Mismatch` if they differ. False means that eager overflowed, so nothing is known."""
    ours, theirs = Call(result), Call(expected)
    if _kinds(ours.tensors) != _kinds(theirs.tensors):
        raise Mismatch("its result had other shapes or types than eager's")
    for got, wanted in zip(ours.tensors, theirs.tensors, strict=True):
        if torch.equal(got, wanted):  # an attention mask, say, with its infinities
            continue
        if not wanted.is_floating_point():
            raise Mismatch("its result differed from eager's")
        if not wanted.isfinite().all():
            return False
        wide = torch.promote_types(wanted.dtype, torch.float32)
        scale = torch.linalg.vector_norm(wanted, dtype=wide).item()
        error = torch.linalg.vector_norm(got - wanted, dtype=wide).item()
        if not error <= (tolerance or _TOLERANCE.get(wanted.dtype, 5e-2)) * scale:
            raise Mismatch(f"its result differed from eager's by {error / max(scale, 1e-30):.1%}")
    return True


def _kinds(tensors: list[Tensor]) -> list[tuple[object, ...]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
