import pytest
import torch

from warmstart.kernels.quantised import rounding

pytest.importorskip("triton")
from warmstart.kernels.quantised.widen import widen


@pytest.mark.parametrize("scale", [0.37, None])
@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_byte_has_the_value_that_torch_gives_it(device, launcher, dtype, kind, scale):
    data = torch.arange(256, dtype=torch.uint8, device=device).repeat(17, 1).view(kind)
    arguments = data, scale and torch.tensor(scale, device=device), dtype
    torch.testing.assert_close(
        widen(launcher, *arguments), rounding.widen(*arguments), rtol=0, atol=0, equal_nan=True
    )
