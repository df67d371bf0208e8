"""Runs a half of a VAE that is made of transformer blocks like a denoiser, each call as a step."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import comfy.sd
from torch import Tensor, nn

from warmstart.base.options import Options
from warmstart.base.override import Override
from warmstart.model.families import Family, is_most_of, repeated_blocks
from warmstart.vae.transfers import Destination, Transfers

from ..comfyui.progress import Progress
from ..comfyui.services import services
from ..host import ComfyHost

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d)
_is_transformer = weakref.WeakKeyDictionary[nn.Module, bool]()


def transformer_of(model: object, decodes: bool) -> nn.Module | None:
    """The decoder or the encoder, if it is one."""
    half = getattr(model, "decoder" if decodes else "encoder", None)
    if not isinstance(half, nn.Module):
        return None
    if half not in _is_transformer:
        blocks = [
            block for block in repeated_blocks(half)
            if not any(isinstance(layer, _CONVOLUTIONS) for layer in block.modules())
        ]  # fmt: skip
        _is_transformer[half] = bool(blocks) and is_most_of(blocks, half)
    return half if _is_transformer[half] else None


@contextmanager
def running(
    vae: Any, half: nn.Module, options: Options, progress: Progress, transfers: Transfers,
    plans: dict[nn.Module, Any],
) -> Iterator[Any]:  # fmt: skip
    """Yields a plain copy of the VAE, which is the fast one for one call."""
    from warmstart.runtime.run import Run  # late, since the first job of other VAEs would wait

    model, plain = vae.first_stage_model, copy.copy(vae)
    host = ComfyHost(vae.patcher, vae.vae_dtype, progress)
    run = Run(services.engine, half, Family(), host, options, type(model).__name__)
    run.resume(plans.pop(half, None))

    def noted(estimate: Callable[..., float], *args: Any) -> float:
        host.memory.step_bytes = float(estimate(*args))
        return host.memory.step_bytes

    def step(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = run.step(forward, args, kwargs)
        transfers.catch_up()
        return result

    def decode(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not isinstance(buffer := kwargs.get("output_buffer"), Tensor):
            return method(*args, **kwargs)
        method(*args, **kwargs | {"output_buffer": Destination(buffer, transfers)})
        transfers.finish()
        return buffer

    plain.__class__ = comfy.sd.VAE
    plain.memory_used_decode = partial(noted, vae.memory_used_decode)
    plain.memory_used_encode = partial(noted, vae.memory_used_encode)
    try:
        with Override(half, "forward", step), Override(model, "decode", decode):
            yield plain
    finally:
        plan = run.close()
        if vae.patcher.is_dynamic():  # otherwise it could keep merged weights in VRAM
            plans[half] = plan
        services.engine.release(half)
