"""Compares two results that only rounding may set apart."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..base.errors import Unsupported
from .arguments import Call

# Relative error. Rounding stays ten times below these; a wrong result is far above.
_TOLERANCE = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 5e-3, torch.float64: 1e-6}


class Mismatch(Unsupported):
    pass


def tolerance_of(dtype: torch.dtype) -> float:
    return _TOLERANCE.get(dtype, 5e-2)


def compare(result: object, expected: object, tolerance: float | None = None) -> bool:
    """Raises `Mismatch` if they differ. False means that eager overflowed, so nothing is known."""
    for _, got, wanted in unequal(Call(result).tensors, Call(expected).tensors):
        if not wanted.isfinite().all():
            return False
        wide = torch.promote_types(wanted.dtype, torch.float32)
        scale = torch.linalg.vector_norm(wanted, dtype=wide).item()
        error = torch.linalg.vector_norm(got - wanted, dtype=wide).item()
        if not error <= (tolerance or tolerance_of(wanted.dtype)) * scale:
            share = error / max(scale, 1e-30)
            raise Mismatch(f"its result differed from the uncompiled one by {share:.1%}")
    return True


def unequal(ours: list[Tensor], theirs: list[Tensor]) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The pairs that rounding may have set apart, with their positions."""
    if _kinds(ours) != _kinds(theirs):
        raise Mismatch("its result had other shapes or types than the uncompiled one")
    for position, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
        if torch.equal(got, wanted):  # an attention mask, say, with its infinities
            continue
        if not wanted.is_floating_point():
            raise Mismatch("its result differed from the uncompiled one")
        yield position, got, wanted


def _kinds(tensors: list[Tensor]) -> list[tuple[object, ...]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
