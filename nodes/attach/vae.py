"""A VAE whose decodes and encodes go through the engine, and otherwise run as they would.

Its model and patcher are the original's. Each call runs ComfyUI's own method on a temporary copy.
"""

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
from warmstart.base.options import Options
from warmstart.base.status import ModelReport
from warmstart.vae import reports
from warmstart.vae.runner import VaeRunner

from ..comfyui import compat
from ..comfyui.progress import Progress
from ..comfyui.services import services
from ..comfyui.stopwatch import size_text
from ..host import ComfyHost
from ..host.memory import ComfyMemory
from ..weights.layers import ComfyLayers
from . import vae_families

_PIECE_ELEMENTS = 2**25  # of pixels in fp32, which are twice the size of what the VAE works on


def attach(vae: Any, options: Options, node_id: str | None, *, measure: bool) -> Any:
    model = getattr(vae, "first_stage_model", None)
    if type(vae) not in (comfy.sd.VAE, FastVAE) or vae_families.family_name(model) is None:
        kind = model if type(vae) in (comfy.sd.VAE, FastVAE) else vae
        reason = f"Warmstart has no kernels for a {type(kind).__name__}, so it passes through"
        if isinstance(model, nn.Module) and hasattr(vae, "device"):
            reports.note_eager(services.engine, _report(vae), reason)
        Progress(node_id).show(reason)
        return vae
    Progress(node_id).note_return("VAE", vae.patcher)
    return _sped_up(copy.copy(vae), _Settings(options, node_id, measure))


def _sped_up(vae: Any, settings: "_Settings") -> Any:
    vae.__class__, vae.warmstart = FastVAE, settings
    return vae


class _Settings:
    def __init__(self, options: Options, node_id: str | None, measure: bool) -> None:
        self.options, self.node_id, self.measure = options, node_id, measure
        self._speedups: dict[bool, VaeRunner] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Settings":
        """Seamless tiling copies a whole VAE. Its runners belong to the model that it had."""
        return _Settings(self.options, self.node_id, self.measure)

    def speedup(self, model: nn.Module, decodes: bool) -> VaeRunner:
        """Another node may have given a copy of the VAE another model."""
        if decodes not in self._speedups or self._speedups[decodes].model is not model:
            read = partial(vae_families.read, model, decodes=decodes)
            self._speedups[decodes] = VaeRunner(services.engine, model, read, decodes=decodes)
        return self._speedups[decodes]


def _through_engine(method: str) -> Any:
    return lambda vae, *args, **kwargs: _call(vae, method, args, kwargs)


class FastVAE(comfy.sd.VAE):
    warmstart: _Settings

    def clone(self) -> Any:
        """Where ComfyUI has this method, it makes a plain VAE."""
        return _sped_up(getattr(super(), "clone", partial(copy.copy, self))(), self.warmstart)

    decode = _through_engine("decode")
    decode_tiled = _through_engine("decode_tiled")
    encode = _through_engine("encode")
    encode_tiled = _through_engine("encode_tiled")


def _call(vae: FastVAE, method: str, args: Any, kwargs: Any) -> Any:
    def stock(on: Any) -> Any:
        return getattr(comfy.sd.VAE, method)(on, *args, **kwargs)

    report, progress = _report(vae), Progress(vae.warmstart.node_id)
    progress.follow(report, vae.patcher, "VAE")
    progress.note_use("VAE")
    given = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
    what = method.replace("_", " ") + ("" if given is None else f" {size_text(given)}")
    try:
        if progress.measuring:
            for _ in range(3):
                with progress.timed(report, what):
                    result = stock(vae)
            return result
        try:
            proxy = _ModelProxy(vae, method, progress)
            with progress.timed(report, what):
                result = stock(proxy.vae)
        except Unsupported as error:
            reason = str(error)
        except compat.CHANGES as error:  # if the input is at fault, ComfyUI's own way says so
            reason = compat.explain(error)
        else:
            reports.note_fast(report, *proxy.speedup.latest)
            return result
        result = stock(vae)
        reports.note_eager(services.engine, report, reason)
        services.engine.status.count({"eager_calls": 1})
        return result
    finally:
        progress.settle(report)
        progress.close()


def _report(vae: Any) -> ModelReport:
    model = vae.first_stage_model
    family = vae_families.family_name(model) or "none"
    return reports.report_for(services.engine, model, type(model).__name__, family, vae.device)


class VaeHost(ComfyHost):
    def __init__(self, patcher: Any, dtype: torch.dtype | None, progress: Progress) -> None:
        super().__init__(patcher, dtype, progress)
        self.layers, self.memory = _VaeLayers(), _VaeMemory(patcher)


class _VaeLayers(ComfyLayers):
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


class _ModelProxy:
    """Passes for the model, in the copy of a VAE that serves one call."""

    def __init__(self, vae: FastVAE, method: str, progress: Progress) -> None:
        settings, self._original = vae.warmstart, vae
        if vae_families.family_name(vae.first_stage_model) is None:
            raise Unsupported("another node gave it another model")
        self._decodes = method.startswith("decode")
        self.speedup = settings.speedup(vae.first_stage_model, self._decodes)
        self._host = VaeHost(vae.patcher, vae.vae_dtype, progress)
        self._job = self.speedup.begin(self._host, settings.options, measure=settings.measure)
        self._network = self.speedup.network(self._host)
        #: ComfyUI then hands `decode` the tensor that the image belongs in.
        self.comfy_has_chunked_io = self._scales = method == "decode"

        self.vae: Any = copy.copy(vae)
        self.vae.__class__, self.vae.first_stage_model = comfy.sd.VAE, self
        self.vae.memory_used_decode = self.vae.memory_used_encode = self._memory_used
        if self._scales:
            self.vae.process_output = lambda image: image
        if method == "encode":
            self.vae.process_input = self._upload

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original.first_stage_model, name)

    def encode(self, pixels: Tensor) -> Any:
        return self._run("encode", pixels)

    def decode(self, latent: Tensor, output_buffer: Tensor | None = None, **options: Any) -> Any:
        image = self._run("decode", latent, **options)
        if not self._scales:
            return image
        vae = self._original
        if output_buffer is None:
            return vae.process_output(image.to(vae.vae_output_dtype()))
        if image.shape != output_buffer.shape:
            raise Unsupported("its image is not of the size that its settings state")
        with recovering_from_memory():
            for source, target in zip(_pieces(image), _pieces(output_buffer), strict=True):
                scaled = source.to(target.dtype, memory_format=torch.contiguous_format, copy=True)
                vae.process_output(scaled)
                target.copy_(scaled)
        return output_buffer

    def decode_output_shape(self, latent: Sequence[int]) -> tuple[int, ...]:
        vae = self._original
        ratio = vae.spacial_compression_decode()
        frames = [vae.upscale_ratio[0](latent[2])] if len(latent) == 5 else []
        channels: int = vars(vae).get("conv_out_channels", vae.output_channels)
        return (latent[0], channels, *frames, latent[-2] * ratio, latent[-1] * ratio)

    def _run(self, method: str, x: Tensor, **options: Any) -> Any:
        vae_families.require_own_functions()
        with self.speedup.active(self._job):
            return getattr(self._original.first_stage_model, method)(x, **options)

    def _upload(self, pixels: Tensor) -> Tensor:
        vae = self._original
        with recovering_from_memory():
            out = torch.empty_like(pixels, device=vae.device, dtype=vae.vae_dtype)
            for source, target in zip(_pieces(pixels), _pieces(out), strict=True):
                target.copy_(vae.process_input(source.to(vae.device)))
        return out

    def _memory_used(self, shape: Sequence[int], dtype: torch.dtype) -> float:
        """Less than ComfyUI's estimate, so that it unloads fewer models."""
        vae, sizes = self._original, list(shape[2:])
        if len(shape) != 4 + self._network.video:
            raise Unsupported("its input is not of the usual kind")
        if self._decodes:  # a latent may be packed, with several pixels in one
            packing = max(vae.spacial_compression_decode() // self._network.factor, 1)
            sizes[-2:] = [size * packing for size in sizes[-2:]]
        ours = self.speedup.bytes_needed(self._host, [1, self._network.channels, *sizes], dtype)
        theirs = vae.memory_used_decode if self._decodes else vae.memory_used_encode
        return float(min(ours, theirs(shape, dtype)))


def _pieces(pixels: Tensor) -> list[Tensor]:
    """A few images or frames each, with all their channels."""
    count = max(_PIECE_ELEMENTS // max(pixels.shape[1] * pixels.shape[-2] * pixels.shape[-1], 1), 1)
    if pixels.ndim == 4:
        return list(pixels.split(count))
    return [frames for video in pixels.split(1) for frames in video.split(count, 2)]
