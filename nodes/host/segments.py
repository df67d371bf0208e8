"""Gives MiniMax H3's blocks one form of arguments, however many segments their tokens are in.

A block modulates each segment (prompt, picture, sound, video) by one row of a table. Traced as they
come, each number of segments would be a compile, and each segment a few kernels. The block also
takes a row for each token, so a single segment can stand for any list of them.
"""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from warmstart.torchutil.arguments import Arguments
from warmstart.torchutil.writes import TensorWatch

from ..comfyui.compat import class_named

_BLOCK = class_named("comfy.ldm.minimax.model.DiTBlock")
_ROWS_FOR_A_TIMESTEP = 3  # video, text and sound
_Segment = tuple[int, int, int | Tensor]  # its start, its end, and its row or each token's


class Segments:
    """It keeps its last answer, since all blocks of a step are asked the same."""

    def __init__(self) -> None:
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
        if self._last is None or not self._last.serves(x, times, segments):
            if not _cover(segments, len(x), len(times) * _ROWS_FOR_A_TIMESTEP):
                return arguments
            self._last = _Joined(x, times, segments)
        return (x, self._last.times, [(None, None, self._last.rows)], *rest), kwargs


class _Joined:
    def __init__(self, x: Tensor, times: Tensor, segments: list[_Segment]) -> None:
        self._given = [times, *segments]
        self._watch = TensorWatch(writes=[row for *_, row in segments if isinstance(row, Tensor)])
        # Video and sound share their first timestep, and a size of 1 would need code of its own.
        self.times = times.expand(2, -1) if len(times) == 1 else times
        self.rows = torch.empty(len(x), dtype=torch.long, device=x.device)
        for start, end, row in segments:
            self.rows[start:end] = row

    def serves(self, x: Tensor, times: Tensor, segments: list[_Segment]) -> bool:
        given = [times, *segments]
        is_same = len(given) == len(self._given) and all(map(operator.is_, given, self._given))
        return is_same and len(x) == len(self.rows) and not self._watch.changed()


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
