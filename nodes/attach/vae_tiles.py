"""Joins the tiles of a tiled video decode as ComfyUI does, with most of the work on the GPU.

ComfyUI blends them in RAM, in more time than it takes to decode them. Its own loop still says where
the tiles lie and how they fade: we run it on one axis at a time, with a marker for each tile.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from warmstart.base.errors import Unsupported
from warmstart.vae.transfers import Transfers, pieces

Deliver = Callable[[int, int, Tensor], None]


class _Span(NamedTuple):
    """A tile, along one axis."""

    latent: slice
    pixels: slice
    shares: Tensor  # of those pixels


def decode(
    vae: Any,
    decode_tile: Callable[[Tensor, Deliver], None],
    transfers: Transfers,
    samples: Tensor,
    **settings: Any,
) -> Any:
    """What `vae.decode_tiled_3d` gives."""
    axes = [_spans(vae, axis, samples.shape[axis], settings) for axis in (2, 3, 4)]
    sizes = [max(span.pixels.stop for span in spans) for spans in axes]
    out = torch.zeros(len(samples), vae.output_channels, *sizes, device=vae.output_device)
    for sample, *spans in product(range(len(samples)), *axes):
        index = slice(sample, sample + 1), slice(None)
        tile = samples[(*index, *(span.latent for span in spans))].to(vae.vae_dtype).to(vae.device)
        target = out[(*index, *(span.pixels for span in spans))]
        shares = [span.shares.to(vae.device) for span in spans]
        decode_tile(tile, _Blend(target, shares, transfers).add)
    transfers.finish()
    return vae.process_output(out)


class _Blend:
    def __init__(self, target: Tensor, shares: list[Tensor], transfers: Transfers) -> None:
        self._target, self._transfers, self._done = target, transfers, 0
        self._by_frame, self._by_pixel = shares[0][:, None, None], torch.outer(*shares[1:])

    def add(self, _: int, start: int, frames: Tensor) -> None:
        count, rows, columns = self._target.shape[2:]
        for piece in pieces(
            frames[:, :, self._done - start : max(count - start, 0), :rows, :columns]
        ):
            if piece.numel():
                span = slice(self._done, self._done + piece.shape[2])
                faded = (piece * self._by_pixel).mul_(self._by_frame[span]).contiguous()
                self._transfers.download(faded, self._target[:, :, span], add=True)
                self._done = span.stop


def _spans(vae: Any, axis: int, length: int, settings: dict[str, Any]) -> list[_Span]:
    """Each tile is decoded to ones, in the channel of its position. They add up to its shares."""
    ratios: list[Any] = [1, 1, 1]
    formulas, tiles = ratios.copy(), []
    ratio = ratios[axis - 2] = vae.upscale_ratio[axis - 2]
    formulas[axis - 2] = (vae.upscale_index_formula or vae.upscale_ratio)[axis - 2]
    along = partial(_along, axis)

    def mark(positions: Tensor) -> Tensor:
        start, count = int(positions.min()), positions.numel()
        tiles.append(slice(start, start + count))
        size = ratio(count) if callable(ratio) else ratio * count
        channel = torch.eye(length, device="cpu")[start].view(1, -1, 1, 1, 1)
        return channel * along(torch.ones(size, device="cpu"))

    probe = copy.copy(vae)
    vars(probe).update(
        first_stage_model=SimpleNamespace(decode=mark), process_output=lambda shares: shares,
        upscale_ratio=ratios, upscale_index_formula=formulas, output_channels=length, device="cpu",
        output_device="cpu", vae_dtype=torch.float32, vae_output_dtype=lambda: torch.float32,
    )  # fmt: skip
    places = along(torch.arange(length, device="cpu"))
    shares = comfy.sd.VAE.decode_tiled_3d(probe, places, **settings)
    if shares.isnan().any():
        raise Unsupported("its tiles leave gaps")
    spans = []
    for tile in tiles:
        own = shares[0, tile.start].flatten()
        if len(used := own.nonzero()):
            pixels = slice(int(used[0]), int(used[-1]) + 1)
            spans.append(_Span(tile, pixels, own[pixels]))
    return spans


def _along(axis: int, values: Tensor) -> Tensor:
    return values.view(1, 1, 1, 1, -1).movedim(4, axis)
