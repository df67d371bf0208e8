import pytest
import torch

from warmstart.ops import fp8


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2, torch.half], ids=str)
@pytest.mark.parametrize("shape", [(8,), (1024, 1024)])
@pytest.mark.parametrize("turned", [False, True])
def test_widened_weight_has_the_values_and_layout_of_a_cast(kind, shape, turned):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(kind)
    weight = weight.t() if turned else weight
    torch.testing.assert_close(
        fp8.widened(weight, torch.bfloat16), weight.bfloat16(), rtol=0, atol=0, check_stride=True
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float32], ids=str)
def test_weights_that_are_widened_together_keep_their_order_and_values(device, dtype):
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    every_byte = torch.arange(256, dtype=torch.uint8, device=device)
    weights = [every_byte.view(kind) for kind in (e4m3, e5m2)]
    weights += [weights[0].view(16, 16), weights[0][3:40], weights[0]]
    expected = [weight.to(dtype) for weight in weights]
    for count in range(len(weights) + 1):
        found = fp8.all_widened(weights[:count], dtype)
        torch.testing.assert_close(found, expected[:count], rtol=0, atol=0, equal_nan=True)
