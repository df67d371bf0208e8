import pytest
import torch
import torch.nn.functional as F

from support.comfyui.workflows import error
from warmstart.kernels.quantised import rounding

pytest.importorskip("triton")
from warmstart.kernels.quantised.quantise import quantise

pytestmark = pytest.mark.usefixtures("loops")


@pytest.mark.parametrize("before_width", [0, 48])
def test_rows_of_any_size_keep_their_precision(device, launcher, dtype, before_width):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    noise = torch.randn(4, 2200, generator=torch.Generator().manual_seed(0))
    noise = (noise * torch.tensor([[0], [1e-3], [1], [1e4]])).to(device, dtype)
    x, before = noise[:, 48:], noise[:, :before_width] * 2
    arguments = x, before if before_width else None, None
    (values, scales), expected = quantise(launcher, *arguments), rounding.quantise(*arguments)
    torch.testing.assert_close(scales, expected[1])
    exact = torch.cat([before.float(), F.gelu(x.float(), approximate="tanh")], 1)
    assert not values[0].float().any()
    # The interpreter's own rounding to fp8 loses a carry.
    most = 0.03 if device == "cuda" else 0.15
    assert all(error(values[row].float() * scales[row], exact[row]) < most for row in (1, 2, 3))
    assert error(expected[0].float() * expected[1], exact) < 0.03


def test_with_one_scale_for_all_large_values_saturate(device, launcher, dtype):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    x = torch.tensor([[8.0, 16, 4096, -4096]], device=device, dtype=dtype).repeat(1, 4)
    values, _ = quantise(launcher, x, x, torch.tensor(2.0, device=device))
    assert values.float().view(2, 4, 4)[:, 0].tolist() == [[4, 8, 448, -448], [4, 8, 448, 0]]
