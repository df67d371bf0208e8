"""Activations that several kernels apply."""

import triton
import triton.language as tl


@triton.jit
def gelu(value: tl.tensor) -> tl.tensor:
    """The form with tanh, written as a sigmoid."""
    return value * tl.sigmoid(value * (1.5957691216 + 0.0713548163 * value * value))
