import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.comfyui.workflows import error
from support.toys import operator_context
from warmstart.ops import attention, attention_trial, tuning
from warmstart.torchutil import attention_kernels
from warmstart.torchutil.devices import stall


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


BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def calls(dtype, device):
    """Named arguments of the operator. Among them they need each kind of padding and fall-back."""

    def call(mask=None, causal=False, scale=None, width=64, keys=77, key_heads=4, dtype=dtype):
        q = heads(4, 40, dtype, device, width).transpose(1, 2).contiguous().transpose(1, 2)
        k, v = (heads(key_heads, keys, dtype, device, width) for _ in range(2))
        return q, k, v, mask, causal, scale

    shown = torch.rand(2, 1, 40, 77, device=device) > 0.3
    shown[0, 0, 3] = False
    bias = torch.randn(1, 1, 40, 80, device=device).to(dtype)
    return {
        "plain": call(),
        "scale": call(scale=0.3),
        "causal": call(causal=True, keys=40),
        "odd heads": call(width=36),
        "wide heads": call(width=320),
        "grouped": call(key_heads=2),
        "boolean mask": call(shown),
        "aligned mask": call(bias, keys=80),
        "mask of keys": call(bias[:, :, :1, :77].contiguous()),
        "grouped and masked": call(shown, key_heads=2),
        "fp32": call(shown, dtype=torch.float32),
        "fp64": call(dtype=torch.float64),
        "no keys": call(keys=0),
    }


def assert_same_bits_as_torch(names, dtype, device):
    for case, call in calls(dtype, device).items():
        with sdpa_kernel([*map(BACKENDS.get, names), SDPBackend.MATH], set_priority=True):
            attention_kernels.by_default(*call)  # a process's first call resets the priorities
        with sdpa_kernel([*map(BACKENDS.get, names), SDPBackend.MATH], set_priority=True):
            expected = attention_kernels.by_default(*call)
        result = attention_kernels.attend(names, *call)
        torch.testing.assert_close(
            result, expected, rtol=0, atol=0, equal_nan=True, msg=f"{case}: {{}}".format
        )


def test_inputs_that_no_kernel_takes_get_torchs_plain_products():
    assert_same_bits_as_torch([], torch.bfloat16, "cpu")


def test_mask_of_a_wrong_type_gets_torchs_error():
    q = heads(4, 5)
    with pytest.raises(RuntimeError, match="attn_mask dtype"):
        attention_kernels.attend(BACKENDS, q, q, q, torch.ones(5, 5).long(), False, None)


@pytest.mark.gpu
@pytest.mark.parametrize("first", BACKENDS)
def test_kernel_called_by_name_gives_the_bits_of_torchs_function(first):
    assert_same_bits_as_torch([first, *(n for n in BACKENDS if n != first)], torch.float16, "cuda")


@pytest.mark.gpu
def test_card_with_only_the_efficient_kernel_uses_it_for_grouped_heads():
    q, k, v, *rest = calls(torch.float16, "cuda")["grouped"]
    repeated = (x.repeat_interleave(2, 1) for x in (k, v))
    expected = attention_kernels.attend(["efficient"], q, *repeated, *rest)
    assert torch.equal(attention_kernels.attend(["efficient"], q, k, v, *rest), expected)


@pytest.mark.gpu
def test_operator_sets_no_flag_of_the_process(monkeypatch):
    q = heads(4, 40, torch.float16, "cuda", 64)
    expected = F.scaled_dot_product_attention(q.float(), q.float(), q.float())
    for name in dir(torch._C):
        if name.startswith("_set_sdp_"):
            monkeypatch.delattr(torch._C, name)
    assert error(attention.OPERATOR(q, q, q, None, False, None), expected) < 1e-3


@pytest.mark.gpu
def test_fastest_kernel_is_measured_once_ever(tmp_path, monkeypatch):
    def attend(context, length):
        q, k, v = (heads(8, length, torch.float16, "cuda", 64) for _ in range(3))
        with context.active(), attention.redirected():
            result = F.scaled_dot_product_attention(q, k, v)
        assert error(result, F.scaled_dot_product_attention(q.float(), k.float(), v.float())) < 1e-3
        return context.tuner.choices

    first = attend(operator_context(tmp_path), 2048)
    monkeypatch.delattr(tuning, "_microseconds")
    monkeypatch.delattr(attention_trial, "_build_all_kernels")
    assert len(first) == 1
    assert attend(operator_context(tmp_path), 3001) == first


@pytest.mark.gpu
def test_one_call_that_is_held_up_does_not_cost_a_kernel_its_place():
    q, calls = heads(8, 2048, torch.float16, "cuda", 64), itertools.count()

    def run(name):
        stall(milliseconds=200 * (next(calls) == 2) if name == "efficient" else 20)
        return q

    candidates = {name: tuning.Candidate(partial(run, name)) for name in BACKENDS}
    assert tuning.measure(candidates).choice == "efficient"
