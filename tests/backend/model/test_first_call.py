"""The first-call check, shown faults that it must catch and rounding that it must let pass."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from support import toys
from support.toys import Session, Stack, tokens
from warmstart.model import first_call
from warmstart.torchutil.arguments import Call
from warmstart.torchutil.compare import Mismatch

WIDTH = 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.attention_gate = self.gate = self.sharpness = 1.0

    def forward(self, x):
        q, k, v = self.qkv(F.layer_norm(x, [WIDTH])).chunk(3, -1)
        x = (
            x
            + self.out(F.scaled_dot_product_attention(q * self.sharpness, k, v))
            * self.attention_gate
        )
        return x + self.down(F.gelu(self.up(F.layer_norm(x, [WIDTH])))) * self.gate


FAULTS = {
    "none": lambda block: None,
    "a dropped bias": lambda block: block.down.bias.zero_(),
    "a dropped inner bias": lambda block: block.up.bias.zero_(),
    "a dropped branch": lambda block: setattr(block, "attention_gate", 0.0),
    "a scale that is 3% off": lambda block: setattr(block, "gate", 1.03),
}


def check(block, fault, x):
    """The fast form rounds at other places, as compiled code does."""
    fast = copy.deepcopy(block).float()
    FAULTS[fault](fast)
    weights = list(block.parameters())
    own = first_call.own_block(block, block.forward, {})
    first_call.check(
        Call(((x,), {})), lambda c: fast(c.tensors[0].float()).to(x.dtype), own, weights
    )


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("residual", [1, 30, 3000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fault_is_caught_however_large_the_residual_is(dtype, residual, fault):
    torch.manual_seed(0)
    block = Block().requires_grad_(False).to(dtype)
    x = (torch.randn(1, 64, WIDTH) * residual).to(dtype)
    if fault == "none":
        check(block, fault, x)
    else:
        with pytest.raises(Mismatch, match="its effect differed"):
            check(block, fault, x)


@pytest.mark.parametrize("kind", ["sharp attention", "equal tokens", "one token", "nothing added"])
def test_rounding_passes_where_it_is_magnified_or_does_not_cancel(kind):
    for seed in range(5):
        torch.manual_seed(seed)
        block, x = Block().requires_grad_(False).bfloat16(), torch.randn(1, 64, WIDTH).bfloat16()
        block.sharpness = 300.0 if kind == "sharp attention" else 1.0
        if kind == "nothing added":
            block.gate = block.attention_gate = 0.0
        x = {"equal tokens": x[:, :1].repeat(1, 64, 1), "one token": x[:, :1]}.get(kind, x)
        check(block, "none", x)


@pytest.mark.parametrize("fault", ["none", "a dropped branch"])
def test_input_that_overflows_is_checked_on_a_smaller_one(fault):
    torch.manual_seed(0)
    block, x = Block().requires_grad_(False).half(), torch.randn(1, 64, WIDTH).half()
    x[0, 0, 0] = torch.inf
    if fault == "none":
        check(block, fault, x)
    else:
        with pytest.raises(Mismatch):
            check(block, fault, x)


class Overflowing(toys.Block):
    def forward(self, x):
        return super().forward(x).exp() * 1e38 * 1e38


def test_code_that_cannot_be_checked_is_not_used(quick_engine):
    with Session(quick_engine, Stack(Overflowing)) as step:
        assert_close(step(tokens()), step.model(tokens()), equal_nan=True)
    assert step.counted["compiled_calls"] == 0
    assert "overflow" in next(iter(step.report.uncompiled))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_twin_that_differs_from_the_hosts_block_is_caught_and_never_run(quick_engine):
    host, model = toys.ToyHost(torch.device("cpu")), Stack()
    host.layers.twin_class = lambda module: nn.Linear if type(module) is Doubling else type(module)
    for block in model.blocks:
        block.down.__class__ = Doubling
    with Session(quick_engine, model, host=host) as step:
        for _ in range(2):
            assert_close(step(tokens()), model(tokens()))
    assert "differed from the uncompiled one" in next(iter(step.report.uncompiled))
