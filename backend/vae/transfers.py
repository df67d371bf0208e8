"""Moves a video's frames between RAM and a GPU, while the GPU goes on with its work."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

_PIECE_ELEMENTS = 2**23
_MOST_UNDER_WAY = 2**28  # bytes. torch keeps this pinned memory for the next time


class Transfers:
    """A download is in its target only after `finish`."""

    def __init__(self, *, pinned: bool) -> None:
        """Without `pinned` memory, each transfer waits for the GPU."""
        self._pinned = pinned
        self._under_way: deque[tuple[Any, Tensor, Callable[[Tensor], object] | None]] = deque()

    def upload(self, source: Tensor, device: torch.device) -> Tensor:
        if (staged := self._staging(source, device)) is None:
            return source.to(device)
        result = staged.copy_(source).to(device, non_blocking=True)
        self._note(device, staged, None)
        return result

    def download(self, source: Tensor, target: Tensor, *, add: bool = False) -> None:
        land = partial(Tensor.add_ if add else Tensor.copy_, target)
        if target.is_cuda or (staged := self._staging(source, source.device)) is None:
            land(source.to(target.device) if add else source)
        else:
            self._note(source.device, staged.copy_(source, non_blocking=True), land)

    def catch_up(self, most: int = _MOST_UNDER_WAY) -> None:
        """Ends the transfers that are ready, and waits only if too many bytes are under way."""
        waiting = self._under_way
        while waiting and (sum(it[1].nbytes for it in waiting) > most or waiting[0][0].query()):
            done, staged, land = waiting.popleft()
            done.synchronize()
            if land is not None:
                land(staged)

    def finish(self) -> None:
        self.catch_up(-1)

    def _staging(self, like: Tensor, device: torch.device) -> Tensor | None:
        if self._pinned and device.type == "cuda":
            with suppress(RuntimeError):  # the host's weights may have all that can be pinned
                return torch.empty_like(like, device="cpu", pin_memory=True)
            self._pinned = False
        return None

    def _note(self, device: torch.device, staged: Tensor, land: Any) -> None:
        self._under_way.append((torch.cuda.current_stream(device).record_event(), staged, land))
        self.catch_up()


class Destination:
    """Passes for a tensor in RAM, to a host that copies frames into parts of it."""

    def __init__(self, tensor: Tensor, transfers: Transfers) -> None:
        self._tensor, self._transfers, self.shape = tensor, transfers, tensor.shape

    def __getitem__(self, index: Any) -> "Destination":
        return Destination(self._tensor[index], self._transfers)

    def __getattr__(self, name: str) -> Any:
        self._transfers.finish()
        return getattr(self._tensor, name)

    def copy_(self, source: Tensor, non_blocking: bool = False) -> "Destination":
        for piece, target in zip(pieces(source), pieces(self._tensor), strict=True):
            self._transfers.download(piece.contiguous(), target)
        return self


def pieces(pixels: Tensor) -> list[Tensor]:
    """A few images or frames each, with all their channels."""
    count = max(_PIECE_ELEMENTS // max(pixels.shape[1] * pixels.shape[-2] * pixels.shape[-1], 1), 1)
    if pixels.ndim == 4:
        return list(pixels.split(count))
    return [frames for video in pixels.split(1) for frames in video.split(count, 2)]
