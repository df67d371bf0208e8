import itertools

import pytest
import torch
import torch.nn.functional as F

from support.workflows import error
from warmstart import attention
from warmstart.compiler.capture import stall
from warmstart.store import Store


def heads(count, length, dtype=torch.float32, device="cpu", width=8):
    return torch.randn(2, count, length, width, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("key_heads", "settings"),
    [
        (4, {}),
        (4, {"scale": 0.7}),
        (4, {"is_causal": True}),
        (4, {"attn_mask": torch.linspace(-3, 3, 30).view(1, 1, 5, 6)}),
        (2, {"enable_gqa": True}),
    ],
)
def test_operator_is_torchs_attention(key_heads, settings):
    q, k, v = heads(4, 5), heads(key_heads, 6), heads(key_heads, 6)
    with attention.redirected():
        result = F.scaled_dot_product_attention(q, k, v, **settings)
    torch.testing.assert_close(result, F.scaled_dot_product_attention(q, k, v, **settings))
    assert result.transpose(1, 2).is_contiguous()  # which is what compiled code was promised


@pytest.mark.gpu
def test_fastest_kernel_is_measured_once_ever(tmp_path, monkeypatch):
    def attend(tuner, length):
        q, k, v = (heads(8, length, torch.float16, "cuda", 64) for _ in range(3))
        with tuner.active(), attention.redirected():
            result = F.scaled_dot_product_attention(q, k, v)
        assert error(result, F.scaled_dot_product_attention(q.float(), k.float(), v.float())) < 1e-3
        return tuner.choices

    first = attend(attention.AttentionTuner(Store(tmp_path)), 2048)
    monkeypatch.delattr(attention.tuning, "fastest")
    monkeypatch.delattr(attention, "_build_both_kernels")
    assert len(first) == 1
    assert attend(attention.AttentionTuner(Store(tmp_path)), 3001) == first


@pytest.mark.gpu
def test_one_call_that_is_held_up_does_not_cost_a_kernel_its_place(tmp_path):
    q, calls = heads(8, 2048, torch.float16, "cuda", 64), itertools.count()

    def run(name):
        stall(milliseconds=200 * (next(calls) == 2) if name == "efficient" else 20)
        return q

    tuner = attention.AttentionTuner(Store(tmp_path))
    assert tuner.choose(q, q, masked=False, own=False, run=run) == "efficient"
