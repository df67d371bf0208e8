"""Stands in for the two halves of an autoencoder."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor, nn

from ..base.errors import Unsupported
from ..base.options import Options
from ..base.override import StandIn
from ..threads.turn import BUSY
from ..vae import reports
from ..vae.runner import VaeRunner
from . import vae_image, vae_ltx, vae_ltx_time, vae_wan
from .host import DiffusersHost
from .process import engine

_TILED = "enable_tiling is on. Without it, a large input runs in strips, which leave no seams"


def stand_ins(vae: Any, options: Options) -> list[StandIn]:
    if not options.uses("kernels"):
        return []
    kind = _WanHalf if isinstance(vae, vae_wan.KINDS) else _Half
    names = (name for name in ("encoder", "decoder") if getattr(vae, name, None) is not None)
    return [kind(vae, options, decodes=name == "decoder").stand_in(vae) for name in names]


def _is_one_value(value: object) -> bool:
    return isinstance(value, Tensor) and len(value.unique()) == 1


class _Half:
    """One that the VAE calls once for each input, or for each tile."""

    def __init__(self, vae: nn.Module, options: Options, *, decodes: bool) -> None:
        self._options, self._decodes, self._vae = options, decodes, weakref.ref(vae)
        # What it knows of the half refers to the half, so it goes with the VAE.
        self._runners = weakref.WeakKeyDictionary[nn.Module, VaeRunner]()

    def stand_in(self, vae: Any) -> StandIn:
        return StandIn(self._half(vae), "forward", self._call)

    def _call(self, half: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        vae = self._vae()
        if vae is None or not args or not isinstance(args[0], Tensor):
            return forward(*args, **kwargs)
        if vae not in self._runners:
            read = partial(vae_image.read, half)
            if isinstance(vae, vae_ltx.KINDS):
                read = partial(vae_ltx.read, half, decodes=self._decodes)
            self._runners[vae] = VaeRunner(engine(), half, read, decodes=self._decodes)
        x, *rest = (value for value in (*args, *kwargs.values()) if value is not None)
        if vae_ltx.takes_timestep(half) and len(rest) == 1 and _is_one_value(rest[0]):
            time = rest[0].flatten()[:1]
            with vae_ltx_time.decoding_at(time):
                result = self._fast(vae, lambda z: forward(z, time.expand(len(z))), x)
        else:
            result = self._fast(vae, forward, x, *rest)
        return forward(*args, **kwargs) if result is None else result

    def _half(self, vae: Any) -> Any:
        return vae.decoder if self._decodes else vae.encoder

    def _require_whole(self, vae: Any, x: Tensor) -> None:
        """Raises `Unsupported` if the call is one that cuts its input into tiles."""

    def _fast(self, vae: Any, eager: Callable[..., Any], *args: Any) -> Tensor | None:
        """None if it must run as it is. The status says which it was."""
        runner, half, x = self._runners[vae], self._half(vae), args[0]
        name, host = f"{type(vae).__name__}'s {type(half).__name__}", DiffusersHost(x.device)
        family, reason = "video" if x.ndim == 5 else "image", BUSY
        report = reports.report_for(engine(), half, name, family, x.device)
        with engine().turn(x.device).taken(host.code.packages) as is_ours:
            try:
                if is_ours:
                    self._require_whole(vae, x)
                    result = runner.call(runner.begin(host, self._options), eager, args, {})
                    reports.note_fast(report, *runner.latest)
                    return result
            except Unsupported as error:
                reason = str(error)
        reports.note_eager(engine(), report, reason)
        engine().status.count({"eager_calls": 1})
        return None


class _WanHalf(_Half):
    """The VAE calls it for a few frames at a time, so we stand in for that whole loop."""

    def stand_in(self, vae: Any) -> StandIn:
        return StandIn(vae, "_decode" if self._decodes else "_encode", self._call)

    def _call(self, vae: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor) or args[0].ndim != 5:
            return method(*args, **kwargs)
        parts = [self._half(vae), vae.post_quant_conv if self._decodes else vae.quant_conv]
        if vae not in self._runners or list(self._runners[vae].model.children()) != parts:
            model, patch = nn.ModuleList(parts), vae.config.get("patch_size") or 1
            read = partial(vae_wan.read, model, decodes=self._decodes, patch=patch)
            self._runners[vae] = VaeRunner(engine(), model, read, decodes=self._decodes)
        eager = (lambda z: method(z).sample) if self._decodes else method
        if (result := self._fast(vae, eager, *args)) is None:
            return method(*args)
        return DecoderOutput(sample=result) if self._decodes else result

    def _require_whole(self, vae: Any, x: Tensor) -> None:
        factor = vae.spatial_compression_ratio if self._decodes else 1
        tile = vae.tile_sample_min_height, vae.tile_sample_min_width
        if vae.use_tiling and (x.shape[3] * factor > tile[0] or x.shape[4] * factor > tile[1]):
            raise Unsupported(_TILED)
