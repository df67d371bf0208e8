"""Lets a norm write its maps with a mirrored border, so that a convolution needs no padded copy."""

import triton
import triton.language as tl


@triton.jit
def _inside(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    return size - 1 - tl.abs(size - 1 - tl.abs(position - 1))


@triton.jit
def source_row(row: tl.tensor, area: tl.tensor, line: tl.tensor) -> tl.tensor:
    """For a pixel of maps that have `area` pixels and `line` columns with their border of one."""
    item = row // area
    pixel, height, width = (row - item * area).to(tl.int32), area // line - 2, line - 2
    return (item * height + _inside(pixel // line, height)) * width + _inside(pixel % line, width)
