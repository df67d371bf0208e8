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
