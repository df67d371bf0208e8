"""Runs jobs in this process, through our nodes and ComfyUI's loader and sampler."""

import asyncio
import functools
from collections import Counter
from dataclasses import dataclass

import comfy.model_management
import comfy.sample
import comfy.sd
import comfy.utils
import torch
from comfy.cli_args import args

import plugin
from plugin.nodes.comfyui.services import services

from ..seeded import models, quantised
from ..simulated.vram import layers_with_weights
from .workflows import error

STEPS = 3
_eager_latents = {}


@functools.cache
def _our_nodes():
    async def listed():
        return await (await plugin.comfy_entrypoint()).get_node_list()

    return {node.define_schema().node_id: node for node in asyncio.run(listed())}


def status():
    return services.engine.snapshot()


@dataclass
class Result:
    latent: torch.Tensor
    #: By how much the counters of the status, and those of the card, rose.
    counted: Counter


class Jobs:
    """One small model on a simulated card, and a second load of its file that never meets us."""

    def __init__(self, folder, card, name="small_flux", stored=None):
        """`stored` is one of the formats in `quantised`, or a type for the loader to narrow to."""
        self._card, self._is_flux = card, "flux" in name
        with layers_with_weights():
            self._lora = models.write(folder, f"{name}_lora")
            path, options = models.write(folder, name), {}
            if isinstance(stored, torch.dtype):
                options["dtype"] = stored
            elif stored:
                quantised.write(folder, name, stored)
                path = path.with_stem(f"{name}_{stored}")
        self._kind = name, stored, args.supports_fp8_compute
        self._load = functools.partial(comfy.sd.load_diffusion_model, str(path), options)
        self.base = self._load()
        # Where activations are rounded to 8 bits, the last bit before that can flip one of them.
        self.tolerance = 2e-2 if stored == "convrot" else 1e-4

    @functools.cached_property
    def _stock(self):
        return self._load()

    @property
    def report(self):
        """The model's part of the status. It must be the latest that our nodes have met."""
        return status()["models"][-1]

    @property
    def weight_range(self):
        return self.base.model.dynamic_vbars[self.base.load_device]

    def model(self, strength=0.0, *, compiled=True):
        model = _our_nodes()["WarmstartSwitchLora"].execute(self.base, self._lora.name, strength)[0]
        return _our_nodes()["WarmstartCompileModel"].execute(model)[0] if compiled else model

    def run(self, model, after_step=lambda step: None):
        before = Counter(status()["counters"]) + self._card.counted
        latent = self._sample(model, after_step)
        return Result(latent, Counter(status()["counters"]) + self._card.counted - before)

    def eager(self, strength=0.0):
        """On a card of this size, since ComfyUI rounds a LoRA only into weights that stay there."""
        key = self._kind, strength, self._card.capacity
        if key not in _eager_latents:
            lora = comfy.utils.load_torch_file(str(self._lora))
            model, _ = comfy.sd.load_lora_for_models(self._stock, None, lora, strength, 0)
            model = model if strength else self._stock  # as Load LoRA does
            self._sample(model, steps=1)  # in its first step they are not rounded yet
            _eager_latents[key] = self._sample(model)
        return _eager_latents[key]

    def check(self, *strengths):
        """Runs a compiled job for each, and holds it to eager's. Returns the last one's counts."""
        expected = [self.eager(strength) for strength in strengths]
        for strength, latent in zip(strengths, expected, strict=True):
            result = self.run(self.model(strength))
            self.require(result, latent)
        return result.counted

    def require(self, result, expected):
        assert error(result.latent, expected) < self.tolerance
        assert result.counted["eager_calls"] == 0 < result.counted["compiled_calls"], status()

    def _sample(self, model, after_step=lambda step: None, steps=STEPS):
        seeded = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        prompt = [[seeded(1, 5, 4096), {"pooled_output": seeded(1, 768)}]]
        noise = seeded((1, 16, 8, 8) if self._is_flux else (1, 16, 2, 8, 8))
        try:
            return comfy.sample.sample(
                model, noise, steps, 1.0, "euler", "simple", prompt, prompt, noise * 0,
                callback=lambda step, *_: after_step(step), disable_pbar=True,
            )  # fmt: skip
        finally:
            comfy.model_management.reset_cast_buffers()  # as ComfyUI does after each node
