"""Puts the sizes of latents and pictures in a user's words, which are pixels."""

from collections.abc import Sequence
from typing import Any

_USUAL_RATIO = 8


def latent_size(shape: Sequence[int], latent_format: Any, ratio: int | None = None) -> str:
    """Empty for sound and shapes. Families count frames in ways of their own, so we do not."""
    if len(shape) not in (4, 5) or "Audio" in type(latent_format).__name__:
        return ""
    ratio = ratio or getattr(latent_format, "spacial_downscale_ratio", _USUAL_RATIO)
    size = _pixels(shape[-1] * ratio, shape[-2] * ratio)
    if len(shape) == 5 and shape[2] > 1:
        return f"{size} video" if shape[0] == 1 else f"{size}, {shape[0]} videos"
    return size if shape[0] == 1 else f"{size}, {shape[0]} pictures"


def picture_size(shape: Sequence[int]) -> str:
    """Of an IMAGE, whose channels come last."""
    return _pixels(shape[-2], shape[-3]) if len(shape) > 3 else ""


def _pixels(width: float, height: float) -> str:
    return f"{round(width)}\N{MULTIPLICATION SIGN}{round(height)}"
