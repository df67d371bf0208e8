"""Gives MiniMax H3's blocks one form of arguments, however many segments their tokens are in.

A block modulates each segment (prompt, picture, sound, video) by one row of a table. Traced as they
come, each number of segments would be a compile, and each segment a few kernels. The block also
takes a row for each token, so a single segment can stand for any list of them.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from warmstart.host.allocations import Allocations
from warmstart.torchutil.arguments import Arguments
from warmstart.torchutil.writes import Unwritten

from ..comfyui.compat import class_named

_BLOCK = class_named("comfy.ldm.minimax.model.DiTBlock")
_ROWS_FOR_A_TIMESTEP = 3  # video, text and sound
_Segment = tuple[int, int, int | Tensor]  # its start, its end, and its row or each token's


class Segments:
    """It keeps its last rows, since all blocks of a step ask for the same."""

    def __init__(self, allocations: Allocations | None = None) -> None:
        self._allocations = allocations or Allocations()
        self._last: _Joined | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A worker gets it without the tensors."""
        return Segments, ()

    def joined(self, block: nn.Module, arguments: Arguments) -> Arguments:
        args, kwargs = arguments
        if type(block) is not _BLOCK or len(args) < 3:
            return arguments
        x, times, segments, *rest = args
        if not (_is_matrix(x) and _is_matrix(times) and type(segments) is list):
            return arguments
        if not _cover(segments, len(x), len(times) * _ROWS_FOR_A_TIMESTEP):
            return arguments
        if self._last is None or not self._last.serves(segments):
            with self._allocations.aside():
                self._last = _Joined(x, segments)
        # Video and sound share their first timestep, and a size of 1 would need code of its own.
        times = times.expand(2, -1) if len(times) == 1 else times
        return (x, times, [(None, None, self._last.rows)], *rest), kwargs


class _Joined:
    """It keeps none of the step's tensors, which a host's recording expects to go with the step."""

    def __init__(self, x: Tensor, segments: list[_Segment]) -> None:
        self._outline = _outline(segments)
        self._given = [(weakref.ref(row), Unwritten(row)) for row in _tensors(segments)]
        self.rows = torch.empty(len(x), dtype=torch.long, device=x.device)
        for start, end, row in segments:
            self.rows[start:end] = row

    def serves(self, segments: list[_Segment]) -> bool:
        return _outline(segments) == self._outline and all(
            given() is row and mark.holds_for(row)
            for row, (given, mark) in zip(_tensors(segments), self._given, strict=True)
        )


def _outline(segments: list[_Segment]) -> list[tuple[int, int | None]]:
    return [(end, row if isinstance(row, int) else None) for _, end, row in segments]


def _tensors(segments: list[_Segment]) -> list[Tensor]:
    return [row for *_, row in segments if isinstance(row, Tensor)]


def _is_matrix(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2


def _cover(segments: list[Any], tokens: int, rows: int) -> bool:
    """Whether each token is in just one of them, which another node's list need not keep to."""
    reached = 0
    for segment in segments:
        if type(segment) is not tuple or len(segment) != 3:
            return False
        start, end, row = segment
        if not (type(start) is type(end) is int and reached == start <= end):
            return False
        if isinstance(row, Tensor):
            if row.dtype != torch.long or row.shape != (end - start,):
                return False
        elif type(row) is not int or not 0 <= row < rows:
            return False
        reached = end
    return reached == tokens
