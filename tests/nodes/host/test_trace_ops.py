from concurrent.futures import ThreadPoolExecutor

import comfy.ldm.flux.math
import comfy.ldm.modules.attention as attention
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from plugin.nodes.host import trace_ops
from plugin.nodes.host.code import ComfyCode
from warmstart.guards.provenance import Provenance
from warmstart.ops.callouts import Exchange


class Calls(TorchFunctionMode, list):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.append(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("x_shape", "matrix_shape"), [((2, 3, 5), (2, 1, 5)), ((2, 5, 3), (1, 5, 1))]
)
def test_rotation_is_comfyuis(x_shape, matrix_shape):
    q, k = torch.randn(2, *x_shape, 8).bfloat16()
    matrices = torch.randn(*matrix_shape, 4, 2, 2)
    rotate = trace_ops.decompositions()[torch.ops.comfy_kitchen.apply_rope.default]
    assert_close(rotate(q, k, matrices), comfy.ldm.flux.math.apply_rope(q, k, matrices))


@pytest.mark.parametrize("heads", [1, 3], ids=["shared", "each head's own"])
@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("apply_rope_", 8), ("apply_rope_split_half", 8), ("apply_rope_split_half_", 8),
        ("rms_rope_", 8), ("rms_rope_split_half", 6), ("rms_rope_split_half_", 6),
    ],
)  # fmt: skip
def test_rotation_gives_and_writes_what_kitchens_does(name, pairs, heads):
    operator = getattr(torch.ops.comfy_kitchen, name).default
    ours, rest = torch.randn(2, 2, 5, 3, 16), [torch.randn(1, 5, heads, pairs, 2, 2)]
    if name.startswith("rms"):
        rest += [*torch.randn(2, 16), 1e-5, *[2 * pairs] * ("split" in name)]
    theirs = ours.clone()
    result = trace_ops.decompositions()[operator](*ours, *rest)
    assert_close((result, ours), (operator(*theirs, *rest), theirs))


def test_rotation_with_more_positions_than_tokens_is_left_to_comfyui():
    rotate = trace_ops.decompositions()[torch.ops.comfy_kitchen.apply_rope1.default]
    assert rotate(torch.randn(1, 2, 5, 8), torch.randn(1, 1, 9, 4, 2, 2)) is NotImplemented


@pytest.mark.parametrize("name", ["basic", "sub_quad", "split"])
def test_exact_attention_is_traced_as_torchs_and_computes_the_same(name):
    function, (q, k, v) = getattr(attention, f"attention_{name}"), torch.randn(3, 2, 9, 16)
    with trace_ops.tracing(), Calls() as calls:
        traced = getattr(attention, f"attention_{name}")(q, k, v, 2)
    assert calls.count(F.scaled_dot_product_attention) == 1
    assert getattr(attention, f"attention_{name}") is function
    assert_close(traced, function(q, k, v, 2))


def test_other_threads_keep_their_attention_during_a_trace_and_their_guards_hold():
    q, k, v = torch.randn(3, 2, 9, 16)
    guards = Provenance.as_of_now({}, [f"{attention.__name__}:attention_basic"], (), {})
    expected = attention.attention_basic(q, k, v, 2)

    def attend(function):
        with Calls() as calls:
            assert torch.equal(function(q, k, v, 2), expected)
        assert F.scaled_dot_product_attention not in calls

    with trace_ops.tracing(), ThreadPoolExecutor(1) as pool:
        pool.submit(attend, kept := attention.attention_basic).result()
        assert pool.submit(guards.changed_state).result() is None
    attend(kept)


def test_sage_attention_is_called_unless_the_file_has_a_choice_of_its_own(monkeypatch):
    monkeypatch.setattr(attention, "optimized_attention", attention.attention_sage)
    block = torch.nn.Sequential(torch.nn.Identity())
    for function, expected in [(None, ["an attention override"]), (attention.attention_basic, [])]:
        block[0].function, exchange = function, Exchange()
        ComfyCode(None).block_arguments(block, ((), {"transformer_options": {}}), exchange)
        assert list(exchange.callouts) == expected
