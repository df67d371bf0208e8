import pytest
import torch
import torch.nn.functional as F

from support.comfyui.workflows import error
from warmstart import kernels
from warmstart.vae.image_ops import wide_attention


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
    result = wide_attention(kernels.load(x.device), x, weight, bias, room)
    assert error(result, exact[:, 0]) <= 1.5 * error(fused, exact) + 1e-6
