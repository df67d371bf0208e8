"""From version 0.9.1, LTX-Video's decoder takes a timestep, which scales and shifts each norm."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base.errors import Unsupported
from ..ops.library import Holding
from ..vae.image_ops import ImageOps
from ..vae.network import Network, Outcome, Port
from ..vae.stages import Features, Norm
from ..vae.video_ops import VideoOps

_timestep: ContextVar[Tensor | None] = ContextVar("warmstart_ltx_timestep", default=None)


def decoding_at(timestep: Tensor) -> AbstractContextManager[None]:
    """It has one value, for all samples."""
    return Holding(_timestep, timestep)


class _ModulatedOps(VideoOps):
    modulations: Mapping[nn.Module, Tensor]  # for each norm, its shift and its scale

    def normalise(
        self,
        norm: Norm,
        x: Features,
        *,
        silu: bool = False,
        out: Tensor | None = None,
        mirrored: bool = False,
    ) -> Tensor:
        shift, scale = self.modulations[norm.layer]
        wide = self._shift(x)
        result: Tensor = self.kernels.rms_norm(
            x.tensor, 1 + scale.to(wide.dtype), wide, eps=norm.eps, silu=False, out=out,
            mirrored=mirrored,
        )  # fmt: skip
        result += shift.to(result.dtype)
        return F.silu(result, inplace=True) if silu else result


class TimedNetwork(Network):
    @property
    def operations(self) -> type[ImageOps]:
        return _ModulatedOps

    def run(self, ops: ImageOps, x: Tensor, room: int, port: Port | None = None) -> Outcome:
        if (timestep := _timestep.get()) is None:
            raise Unsupported("it was given no timestep")
        cast(_ModulatedOps, ops).modulations = dict(_modulations(self.part, timestep, x.dtype))
        return super().run(ops, x, room, port)


def _modulations(
    decoder: Any, timestep: Tensor, dtype: torch.dtype
) -> Iterator[tuple[nn.Module, Tensor]]:
    def embedded(owner: Any, rows: int) -> Any:
        sizes = {"resolution": None, "aspect_ratio": None, "batch_size": 1}
        return owner.time_embedder(timestep=scaled, hidden_dtype=dtype, **sizes).view(rows, -1)

    scaled = timestep * decoder.timestep_scale_multiplier
    for block in (decoder.mid_block, *decoder.up_blocks):
        embedding = embedded(block, 4)
        for resnet in block.resnets:
            both = (embedding + resnet.scale_shift_table).chunk(2)
            yield from zip((resnet.norm1, resnet.norm2), both, strict=True)
    yield decoder.norm_out, embedded(decoder, 2) + decoder.scale_shift_table
