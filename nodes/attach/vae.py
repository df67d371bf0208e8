"""A VAE whose decodes and encodes go through the engine, and otherwise run as they would.

Its model and patcher are the original's. Each call runs ComfyUI's own method on a temporary copy.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import comfy.model_management as mm
import comfy.sd
from torch import Tensor, nn

from warmstart.base.errors import Unsupported
from warmstart.base.options import Options
from warmstart.base.status import ModelReport
from warmstart.vae import reports
from warmstart.vae.runner import VaeRunner
from warmstart.vae.transfers import Transfers

from ..comfyui import compat
from ..comfyui.progress import Progress
from ..comfyui.services import services
from ..comfyui.sizes import latent_size, picture_size
from . import vae_families, vae_loads, vae_regions
from .vae_proxy import ModelProxy, VaeHost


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
        self.plans: dict[nn.Module, Any] = {}  # of the halves that run as regions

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

    half = vae_regions.transformer_of(vae.first_stage_model, method.startswith("decode"))
    report, progress = _report(vae, half), Progress(vae.warmstart.node_id)
    progress.follow(report, vae.patcher, "VAE")
    progress.note_use("VAE")
    given = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
    shape = () if given is None else given.shape
    try:
        with progress.timed(report, _in_words(vae, method, shape), (method, shape)):
            if progress.measuring:
                return stock(vae)
            with vae_loads.skipping(vae.patcher, vae.warmstart.options):
                try:
                    if half is not None:
                        return _in_regions(vae, stock, progress, half)
                    size = 0 if given is None else given.numel()
                    return _in_stages(vae, method, stock, progress, report, size)
                except Unsupported as error:
                    reason = str(error)
                except compat.CHANGES as error:  # if the input is at fault, ComfyUI's way says so
                    reason = compat.explain(error)
                result = stock(vae)
            reports.note_eager(services.engine, report, reason)
            services.engine.status.count({"eager_calls": 1})
            return result
    finally:
        progress.settle(report)
        progress.close()


def _in_words(vae: FastVAE, method: str, shape: Sequence[int]) -> str:
    if method.startswith("encode"):
        return f"Encoding {picture_size(shape)}".strip()
    ratio = getattr(vae, "upscale_ratio", None)  # a video VAE has one for each axis
    ratio = ratio[-1] if isinstance(ratio, tuple) else ratio
    return f"Decoding {latent_size(shape, None, ratio if type(ratio) is int else None)}".strip()


def _in_stages(
    vae: FastVAE, method: str, stock: Callable[[Any], Any], progress: Progress,
    report: ModelReport, size: int,
) -> Any:  # fmt: skip
    settings, model = vae.warmstart, vae.first_stage_model
    if vae_families.family_name(model) is None:
        raise Unsupported("another node gave it another model")
    speedup = settings.speedup(model, method.startswith("decode"))
    host = VaeHost(vae.patcher, vae.vae_dtype, progress)
    job = speedup.begin(host, settings.options, measure=settings.measure, size=size)
    result = stock(ModelProxy(vae, method, speedup, job, _transfers()).vae)
    reports.note_fast(report, *speedup.latest)
    return result


def _in_regions(
    vae: FastVAE, stock: Callable[[Any], Any], progress: Progress, half: nn.Module
) -> Any:
    options, plans = vae.warmstart.options, vae.warmstart.plans
    with vae_regions.running(vae, half, options, progress, _transfers(), plans) as plain:
        return stock(plain)


def _transfers() -> Transfers:
    return Transfers(pinned=mm.MAX_PINNED_MEMORY > 0)


def _report(vae: Any, half: nn.Module | None = None) -> ModelReport:
    """A `half` that runs as regions has one of its own."""
    model = vae.first_stage_model
    family = vae_families.family_name(model) or "none"
    return reports.report_for(
        services.engine, model if half is None else half, type(model).__name__, family, vae.device
    )
