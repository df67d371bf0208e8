"""The user's attention takes the place of ours."""

import torch
import torch.nn.functional as F

from support import toys
from support.simulated.graphs import REPLAYABLE
from support.toys import Session, Stack, tokens
from warmstart.ops.attention_backends import AttentionBackend


class FirstKeys(AttentionBackend):
    """Far from exact, and so easy to tell."""

    name, exact, capturable = "first keys", False, False

    def supports(self, call):
        return call.k.shape[2] > 4

    def run(self, call):
        return F.scaled_dot_product_attention(call.q, call.k[:, :, :2], call.v[:, :, :2])


def test_chosen_attention_shares_the_exact_code_and_runs_where_it_can(
    quick_engine, device_with_graphs
):
    device = device_with_graphs
    model = Stack(toys.Attending).to(device)
    long, short = tokens(2, 8, device=device), tokens(2, 4, device=device)
    with Session(quick_engine, model, family=REPLAYABLE, attention=FirstKeys()) as step:
        results = [step(long) for _ in range(3)]
        assert step.counted["compiled_calls"] == 2 and torch.equal(results[0], results[2])
        assert step.report.replay == "off: no CUDA graph can hold first keys attention"
        assert not torch.allclose(results[0], model(long), atol=1e-2)
        torch.testing.assert_close(step(short), model(short), atol=1e-3, rtol=1e-3)
    with Session(quick_engine, model, family=REPLAYABLE) as step:
        torch.testing.assert_close(step(long), model(long), atol=1e-3, rtol=1e-3)
        assert (step.counted["compiled_calls"], step.counted["traces"]) == (2, 0)
