"""A pipeline that was given to `warmstart.compile`, beside an untouched one to compare it with."""

import copy
from functools import cache

import torch

import warmstart
from support.comfyui.workflows import error
from support.seeded import pipelines
from support.seeded.pipelines import image
from warmstart.diffusers import process

ATTENTION = ["to_q", "to_k", "to_v"]
MIXED = ["to_q", "to_v", "conv1", "upsamplers.0.conv", "conv_in", "linear_2"]
SCALED = {"cross_attention_kwargs": {"scale": 0.6}}


@cache
def mixed_lora(seed):
    return pipelines.lora(pipelines.sd15, 2, MIXED, seed)


class Pair:
    def __init__(self, make, device="cpu"):
        self.ours, self.plain = warmstart.compile(make().to(device)), make().to(device)
        self.tolerance = 2e-4 if device == "cpu" else 2e-2  # cuDNN convolves in TF32

    def change(self, action):
        for pipe in (self.ours, self.plain):
            action(pipe)

    def compare(self, *, compiled=True, call=image, **settings):
        before = warmstart.snapshot()["counters"]
        result = call(self.ours, **settings)
        status = warmstart.snapshot()
        self.counted = {name: n - before[name] for name, n in status["counters"].items()}
        assert error(result, call(self.plain, **settings)) < self.tolerance
        if compiled:
            counted = self.counted
            assert counted["eager_calls"] == 0 < counted["compiled_calls"], status["messages"]
        return result

    def report(self, model):
        return process.engine()._states[model].report

    def load(self):
        weights = mixed_lora(0)
        self.change(lambda pipe: pipe.load_lora_weights(copy.deepcopy(weights), adapter_name="a"))
        return self


def after_first_step(action):
    def callback(pipe, step, time, values):
        if step == 0:
            action(pipe)
        return values

    return {"callback_on_step_end": callback}


def step_after(action, pipe):
    """The UNet's next result in the middle of a run. On a GPU there is a graph for it by then."""
    results = []

    def act(pipe):
        results.extend(denoise(pipe) for _ in range(7 if pipe.device.type == "cuda" else 0))
        action(pipe)
        results.append(denoise(pipe))

    image(pipe, output_type="latent", **after_first_step(act))
    return results[-1]


def once_inside(block, action):
    """In the middle of the next step."""

    def hook(*_):
        handle.remove()
        action()

    handle = block.register_forward_pre_hook(hook)


def denoise(pipe, **settings):
    """One call of a pipeline's UNet, or of a UNet."""
    unet = getattr(pipe, "unet", pipe)
    x, prompt = (torch.linspace(-20, 20, n, device=unet.device).sin() for n in (768, 160))
    with torch.no_grad():
        return unet(x.view(2, 4, 8, 12), 500, prompt.view(2, 5, 16), **settings).sample
