"""VAE Speedup in the tests' own process. Import ComfyUI first."""

import torch

from plugin.nodes.attach import vae as adapter
from warmstart.base.options import Options


def fast(vae, measure=False):
    return adapter.attach(vae, Options(), None, measure=measure)


def seeded(model):
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.normal_(generator=generator)
        if name.endswith("gamma") or weight.ndim <= 1:
            weight.mul_(0.2).add_(not name.endswith("bias"))
        else:
            weight /= weight[0].numel() ** 0.5
    for name, statistic in model.named_buffers():
        if name.endswith(("-of-means", "running_var", "running_mean")):
            statistic.uniform_(0.5, 1.5, generator=generator)
    return model.eval()


def noise(*shape):
    """With a slope, so that no strip has the whole image's statistics."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values + torch.linspace(-1, 1, shape[-2])[:, None]


def counters(engine):
    return engine.status.snapshot()["counters"]
