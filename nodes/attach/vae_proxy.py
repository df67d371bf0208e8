"""Runs a half of a VAE that is a row of stages, for one call of one of the VAE's methods."""

import copy
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import comfy.model_management as mm
import comfy.sd
import torch
from torch import Tensor, nn

from warmstart.base.errors import Unsupported, recovering_from_memory
from warmstart.vae.network import Port
from warmstart.vae.runner import VaeJob, VaeRunner
from warmstart.vae.transfers import Transfers, pieces

from ..comfyui.progress import Progress
from ..host import ComfyHost
from ..host.memory import ComfyMemory
from ..weights.layers import ComfyLayers
from . import vae_families, vae_tiles


class VaeHost(ComfyHost):
    def __init__(self, patcher: Any, dtype: torch.dtype | None, progress: Progress) -> None:
        super().__init__(patcher, dtype, progress)
        self.layers, self.memory = _VaeLayers(), _VaeMemory(patcher)


class _VaeLayers(ComfyLayers):
    def is_bookkeeping(self, attribute: str) -> bool:
        return super().is_bookkeeping(attribute) or attribute.startswith("warmstart_")

    def weight_attributes(self, module: nn.Module) -> Sequence[str]:
        return ()  # weights are borrowed anew for each call


class _VaeMemory(ComfyMemory):
    def __init__(self, patcher: Any) -> None:
        super().__init__(patcher.load_device)
        self._patcher = weakref.proxy(patcher)

    def free(self) -> float:
        """With the pages that dynamic VRAM would evict for us."""
        return float(self._patcher.get_free_memory(self.device))

    def reclaim(self, size: float) -> None:
        """A VAE asks only after an allocation has failed."""
        if self.device.type == "cuda":
            mm.discard_cuda_async_error()
        mm.soft_empty_cache()


class ModelProxy:
    """Passes for the model, in `vae`: a plain copy of the VAE, which serves that call."""

    def __init__(
        self, vae: Any, method: str, speedup: VaeRunner, job: VaeJob, transfers: Transfers
    ) -> None:
        self._original, self._speedup, self._transfers = vae, speedup, transfers
        self._decodes = method.startswith("decode")
        self._job, self._host = job, job.host
        self._network = speedup.network(self._host)
        self._is_whole = self._network.part is vae.first_stage_model  # with no code around it
        self._unsent: tuple[Tensor, Tensor] | None = None  # a stand-in, and the pixels in RAM

        self.vae: Any = copy.copy(vae)
        self.vae.__class__, self.vae.first_stage_model = comfy.sd.VAE, self
        self._scales = False
        if self._network.video and not self._is_whole:  # the model cuts it up and moves it itself
            return
        #: ComfyUI then hands `decode` the tensor that the image belongs in.
        self.comfy_has_chunked_io = self._scales = method == "decode"
        self.vae.memory_used_decode = self.vae.memory_used_encode = self._memory_used
        if self._scales:
            self.vae.process_output = lambda image: image
        if method == "encode":
            self.vae.process_input = self._take_pixels
        if method == "decode_tiled" and self._is_whole:
            self.vae.decode_tiled_3d = partial(vae_tiles.decode, vae, self._decode_to, transfers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original.first_stage_model, name)

    def encode(self, pixels: Tensor, **options: Any) -> Any:
        if self._unsent is None:
            return self._run("encode", pixels, **options)
        (stand_in, video), self._unsent = self._unsent, None
        if pixels is not stand_in or options:
            raise Unsupported("its input is not of the usual kind")
        port = Port(fetch=lambda sample, frames: self._upload(video[sample, None, :, frames]))
        return self._stream("encode", pixels, port)

    def encode_tiled(self, pixels: Tensor, **options: Any) -> Any:
        """ComfyUI asks only a model that cuts its own tiles."""
        return self._run("encode_tiled", pixels, **options)

    def decode(self, latent: Tensor, output_buffer: Tensor | None = None, **options: Any) -> Any:
        if output_buffer is None or options:
            image = self._run("decode", latent, **options)
            if output_buffer is None:
                vae = self._original
                return (
                    vae.process_output(image.to(vae.vae_output_dtype())) if self._scales else image
                )
            self._download(output_buffer, 0, 0, image)
        else:
            self._decode_to(latent, partial(self._download, output_buffer))
        self._transfers.finish()
        return output_buffer

    def decode_output_shape(self, latent: Sequence[int]) -> tuple[int, ...]:
        vae = self._original
        if hasattr(vae.first_stage_model, "decode_output_shape") and len(latent) == 5:
            return tuple(vae.first_stage_model.decode_output_shape(latent))
        ratio = vae.spacial_compression_decode()
        frames = [vae.upscale_ratio[0](latent[2])] if len(latent) == 5 else []
        channels: int = vars(vae).get("conv_out_channels", vae.output_channels)
        return (latent[0], channels, *frames, latent[-2] * ratio, latent[-1] * ratio)

    def _run(self, method: str, x: Tensor, **options: Any) -> Any:
        vae_families.require_own_functions()
        model = self._original.first_stage_model
        with self._speedup.active(self._job):
            return getattr(model, method)(x, **options)

    def _streams(self, x: Tensor) -> bool:
        return self._is_whole and x.ndim == 5 and self._network.frames(x.shape) > 1

    def _stream(self, method: str, x: Tensor, port: Port) -> Tensor:
        vae_families.require_own_functions()
        eager = getattr(self._original.first_stage_model, method)
        return self._speedup.call(self._job, eager, (x,), {}, port)

    def _decode_to(self, latent: Tensor, deliver: vae_tiles.Deliver) -> None:
        if self._streams(latent):
            self._stream("decode", latent, Port(deliver=deliver))
        else:
            image = self._run("decode", latent)
            with recovering_from_memory():
                deliver(0, 0, image)

    def _download(self, out: Tensor, sample: int, start: int, image: Tensor) -> None:
        """`image` is a few of its frames, or whole."""
        is_video = out.ndim == 5 and out.shape[2] > 1
        out = out[sample : sample + len(image)]
        out = out[:, :, start : start + image.shape[2]] if is_video else out
        if image.shape != out.shape:
            raise Unsupported("its image is not of the size that its settings state")
        for source, target in zip(pieces(image), pieces(out), strict=True):
            scaled = source.to(target.dtype, memory_format=torch.contiguous_format, copy=True)
            self._original.process_output(scaled)
            if is_video:
                self._transfers.download(scaled, target)
            else:
                target.copy_(scaled)

    def _take_pixels(self, pixels: Tensor) -> Tensor:
        vae = self._original
        if self._streams(pixels):
            stand_in = torch.empty((), device=vae.device, dtype=vae.vae_dtype).expand(pixels.shape)
            self._unsent = stand_in, pixels
            return stand_in
        with recovering_from_memory():
            out = torch.empty_like(pixels, device=vae.device, dtype=vae.vae_dtype)
            for source, target in zip(pieces(pixels), pieces(out), strict=True):
                target.copy_(vae.process_input(source.to(vae.device)))
        return out

    def _upload(self, frames: Tensor) -> Any:
        vae = self._original
        return vae.process_input(self._transfers.upload(frames, vae.device)).to(vae.vae_dtype)

    def _memory_used(self, shape: Sequence[int], dtype: torch.dtype) -> float:
        """Less than ComfyUI's estimate, so that it unloads fewer models."""
        vae, sizes = self._original, list(shape[2:])
        if len(shape) not in (4, 4 + self._network.video):
            raise Unsupported("its input is not of the usual kind")
        if self._decodes:  # a latent may be packed, with several pixels in one
            packing = max(vae.spacial_compression_decode() // self._network.factor, 1)
            sizes[-2:] = [size * packing for size in sizes[-2:]]
        ours = self._speedup.bytes_needed(self._host, [1, self._network.channels, *sizes], dtype)
        theirs = vae.memory_used_decode if self._decodes else vae.memory_used_encode
        return float(min(ours, theirs(shape, dtype)))
