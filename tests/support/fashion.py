"""A small flow-matching transformer of Flux's design, and its training on Fashion-MNIST.

Fashion-MNIST is by Zalando Research. Debian's package `dataset-fashion-mnist` has it.
"""

import copy
import gzip
from pathlib import Path

import torch
from diffusers import FluxTransformer2DModel
from torch import nn
from torch.nn import functional as F

DATA = Path("/usr/share/datasets/fashion-mnist")
CLASSES, SIDE, PATCH = 10, 28, 4
GRID = SIDE // PATCH


class Fashion(nn.Module):
    """Predicts noise minus picture. A prompt is a one-hot class, or zeros for none."""

    def __init__(self, heads=3, blocks=5):
        super().__init__()
        self.transformer = FluxTransformer2DModel(
            in_channels=PATCH**2 + 2 * GRID, out_channels=PATCH**2, num_layers=1,
            num_single_layers=blocks - 1, attention_head_dim=32, num_attention_heads=heads,
            joint_attention_dim=CLASSES, pooled_projection_dim=CLASSES, axes_dims_rope=(4, 14, 14),
        )  # fmt: skip
        ids = torch.cartesian_prod(torch.arange(1), torch.arange(GRID), torch.arange(GRID))
        self.register_buffer("ids", ids.float())
        self.register_buffer("places", F.one_hot(ids[:, 1:], GRID).flatten(1).float())

    def forward(self, x, sigma, prompt):
        patches = F.pixel_unshuffle(x, PATCH).flatten(2).mT
        tokens = torch.cat([patches, self.places.expand(len(x), -1, -1)], -1)
        (velocity,) = self.transformer(
            hidden_states=tokens, encoder_hidden_states=prompt, pooled_projections=prompt[:, 0],
            timestep=sigma, img_ids=self.ids, txt_ids=self.ids[:1], return_dict=False,
        )  # fmt: skip
        return F.pixel_shuffle(velocity.mT.unflatten(2, (GRID, GRID)), PATCH)


def prompts(labels):
    return F.one_hot(labels, CLASSES).float()[:, None]


def read(folder):
    def values(name, header):
        data = bytearray(gzip.decompress((folder / f"train-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    return values("images-idx3", 16).view(-1, 1, SIDE, SIDE), values("labels-idx1", 8).long()


def trained(folder=DATA, updates=1500, batch=64, device="cpu", **size):
    torch.manual_seed(0)
    pictures, labels = (tensor.to(device) for tensor in read(folder))
    model = Fashion(**size).to(device)
    average = copy.deepcopy(model).requires_grad_(False)
    named = dict(model.named_parameters())
    inner = [name for name, weight in named.items() if weight.ndim == 2 and "blocks" in name]
    optimizers = [
        torch.optim.Muon([named.pop(name) for name in inner], adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(named.values(), betas=(0.9, 0.95)),
    ]
    for update in range(updates):
        chosen = torch.randint(len(labels), (batch,), device=device)
        clean = pictures[chosen] / 127.5 - 1
        prompt = prompts(labels[chosen]) * (torch.rand(batch, 1, 1, device=device) > 0.1)
        noise, sigma = torch.randn_like(clean), torch.rand(batch, 1, 1, 1, device=device)
        with torch.autocast(device, torch.bfloat16):
            velocity = model(clean.lerp(noise, sigma), sigma.flatten(), prompt)
        loss = F.mse_loss(velocity.float(), noise - clean)
        loss.backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 4e-3 * min((update + 1) / 30, 1 - update / updates)
            optimizer.step()
            optimizer.zero_grad()
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.03)
        if update % 100 == 0:
            print(f"update {update} of {updates}: loss {loss.item():.3f}", flush=True)
    return average.eval()
