"""Tiny models for the engine's tests, and a way to run them as a sampler would."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from warmstart.base.options import Options
from warmstart.host import Host
from warmstart.model.families import Family
from warmstart.ops.context import OperatorContext
from warmstart.runtime.engine import Engine
from warmstart.runtime.run import Run

WIDTH = 16
GAIN = 1.0
SETTINGS = SimpleNamespace(offset=0.0)
TABLE = torch.ones(WIDTH)
CALLS = 0
SEEN = []


class ToyHost(Host):
    """A subclass may define any method of a host's parts, which then takes that one's place."""

    def __init__(self, device, compute_dtype=None):
        super().__init__(device, compute_dtype)
        self.code.packages = frozenset({"support"})
        for part in (self.layers, self.code, self.weights, self.memory, self.jobs):
            for name in vars(type(part)).keys() & set(dir(self)) - set(dir(ToyHost)):
                setattr(part, name, getattr(self, name))


def activation(x):
    return F.silu(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.strength = 1.0

    def forward(self, x, scale=1.0):
        inner = self.down(activation(self.up(x)))
        return x + inner * (GAIN * self.strength * scale) + SETTINGS.offset


class Branching(Block):
    def forward(self, x):
        return super().forward(x, 2.0 if x.shape[1] > 8 else 1.0)


class Mixing(Block):
    def forward(self, x):
        return super().forward(x) * x.shape[1] + x.shape[2]


class Casting(Block):
    def forward(self, x):
        hidden = F.linear(x, self.up.weight.to(x.dtype))
        return x + F.linear(hidden.tanh(), self.down.weight.to(x.dtype))


class Slicing(Block):
    def forward(self, x, split):
        return torch.cat([super().forward(x[:, :split]), x[:, split:] * 2], 1)


class InPlace(Block):
    def forward(self, x, other):
        x += self.down(self.up(x))
        x += other
        return x


class Patched(Block):
    """Writes to its input between two calls of a patch."""

    def forward(self, x, patch):
        x += self.down(patch(self.up(x)).tanh())
        return x + self.down(patch(self.up(x)).tanh())


class PatchedTwice(Block):
    def forward(self, x, patch):
        x = x + self.down(patch(self.up(x)).tanh())
        heads = self.up(x).unflatten(-1, (2, WIDTH)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
        return x + self.down(patch(mixed) + mixed)


class Attending(Block):
    def forward(self, x):
        heads = self.up(x).unflatten(-1, (2, WIDTH)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads)
        return x + self.down(mixed.transpose(1, 2).flatten(2))


class Capturing(Block):
    def forward(self, x):
        return super().forward(x) * TABLE


class Literal(Block):
    def forward(self, x):
        return super().forward(x) * torch.tensor([2.0], device=x.device)


class ValueBranch(Block):
    def forward(self, x):
        return super().forward(x, 2.0 if x.sum() > 0 else 1.0)


class Noisy(Block):
    def forward(self, x):
        return super().forward(x) + torch.randn_like(x)


class Wasteful(Block):
    """Draws random numbers and drops them, which still moves the generator on."""

    def forward(self, x):
        torch.randn_like(x)
        return super().forward(x)


class Remembering(Block):
    def forward(self, x):
        self.strength += 1
        return super().forward(x)


class Averaging(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, x):
        self.total.add_(1)
        return super().forward(x) + self.total


class Counting(Block):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return super().forward(x)


class Collecting(Block):
    def forward(self, x):
        SEEN.append(x)
        return super().forward(x)


def ramp():
    return torch.arange(WIDTH) / WIDTH


class Ramping(Block):
    def forward(self, x):
        return super().forward(x) * ramp()


class Rotating(Block):
    """Calls an operator that a package other than torch registers."""

    def forward(self, x, matrices):
        heads = self.up(x).unflatten(-1, (2, WIDTH)).transpose(1, 2)
        turned = torch.ops.comfy_kitchen.apply_rope1(heads, matrices)
        return self.down(turned.transpose(1, 2).flatten(2))


class Reporting(Block):
    def forward(self, x, notes):
        notes.append("ran")
        return super().forward(x)


class Knob:
    def __init__(self, value):
        self.value = value


class ReadsObject(Block):
    def __init__(self):
        super().__init__()
        self.knob = Knob(2.0)

    def forward(self, x):
        try:
            scale = self.knob.value
        except Exception:
            scale = 1.0
        return super().forward(x, scale)


class ReadsArgument(Block):
    def forward(self, x, knob):
        return super().forward(x, knob.value)


class Straying(Block):
    """Does part of its work on another device."""

    def forward(self, x):
        stray = torch.arange(WIDTH, device="cpu" if x.is_cuda else "meta").sin()
        return super().forward(x) + torch.zeros_like(stray, device=x.device)


class TwoFaced(Block):
    """Computes something else when it is traced."""

    def forward(self, x):
        return super().forward(x, 1.0 if type(x) is torch.Tensor else 3.0)


class Stack(nn.Module):
    def __init__(self, block=Block, seed=0, depth=2):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.requires_grad_(False)

    def forward(self, x, *args, **kwargs):
        for block in self.blocks:
            x = block(x, *args, **kwargs)
        return x


def tokens(*sizes, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*(sizes or (2, 6)), WIDTH, generator=generator).to(device)


class Session:
    """One sampling run. Calling it is one step; `counted` is what that step added."""

    def __init__(
        self,
        engine,
        model,
        *,
        host=None,
        family=None,
        disabled=(),
        **options,
    ):
        self.engine, self.model = engine, model
        host = host or ToyHost(next(model.parameters()).device)
        options = Options(disabled=frozenset(disabled), **options)
        self.run = Run(engine, model, family or Family(), host, options, "Toy")
        self.report = self.run.report

    def __call__(self, *args, **kwargs):
        before = self.engine.snapshot()["counters"]
        with torch.inference_mode():
            result = self.run.step(self.model.forward, args, kwargs)
        self.counted = {k: n - before[k] for k, n in self.engine.snapshot()["counters"].items()}
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run.close()


def operator_context(folder, **settings):
    """As a run would make it, with a store in `folder`."""
    engine = Engine(folder)
    return OperatorContext(engine.kernels, engine.tuner, Options(), **settings)
