import pytest
import torch
import torch.nn.functional as F

from support.workflows import error
from warmstart import kernels
from warmstart.kernels import reference
from warmstart.vae.wide_attention import attend

pytest.importorskip("triton")
from warmstart.kernels.softmax import softmax


@pytest.mark.parametrize(("width", "keys"), [(16, 1), (48, 35), (8208, 8200)])
@pytest.mark.parametrize("offset", [0, -9000])
def test_kernel_and_reference_are_torchs_softmax(device, launcher, width, keys, offset):
    generator = torch.Generator().manual_seed(keys)
    scores = (torch.randn(3, width, generator=generator) * 30 + offset).to(device)
    scores[:, keys:] = 1e9  # padding may hold anything
    expected = F.pad((scores[:, :keys].double() * 0.1).softmax(1), (0, width - keys))
    arguments = scores, keys, 0.1, torch.float16
    for weights, totals in (softmax(launcher, *arguments), reference.softmax(*arguments)):
        assert weights.dtype == torch.float16 and (weights.amax(1) == 1).all()
        assert error(weights / totals, expected) < 4e-4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "room"), [(1, 1e9), (4225, 1e9), (1001, 0)])
def test_wide_attention_is_as_exact_as_torchs_with_large_scores(dtype, tokens, room):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(s, device="cuda").to(dtype) for s in [(2, tokens, 512), (1536, 512), (1536,)]
    )
    qkv = F.linear(x, weight := weight / 4, bias)[:, None]
    exact, fused = (F.scaled_dot_product_attention(*t.chunk(3, -1)) for t in (qkv.double(), qkv))
    result = attend(kernels.load(x.device), x, weight, bias, room)
    assert error(result, exact[:, 0]) <= 1.5 * error(fused, exact) + 1e-6
