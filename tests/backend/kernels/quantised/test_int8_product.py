import pytest
import torch

from support.comfyui.workflows import error
from warmstart.kernels.quantised import rounding
from warmstart.ops.int8 import tilings

pytest.importorskip("triton")
from warmstart.kernels.quantised.int8_product import int8_product

pytestmark = pytest.mark.usefixtures("loops")
# This card is given every tiling.
TILINGS = [it for few in (True, False) for it in tilings((10, 0), few_rows=few)]


@pytest.mark.parametrize(
    ("rows", "width", "depth", "by_row"),
    [(1, 272, 512, True), (1100, 144, 208, False), (5, 7, 40, True)],
)
def test_every_tiling_gives_the_same_scaled_product(
    device, launcher, dtype, rows, width, depth, by_row
):
    torch.manual_seed(0)
    x, weight = (torch.randint(-127, 128, (n, depth), device=device).char() for n in (rows, width))
    x_scales = torch.rand(rows, 1, device=device) / 1000
    scales = torch.rand((width, 1) if by_row else (), device=device) / 100
    bias = torch.randn(width, device=device).to(dtype) if by_row else None
    arguments = x, x_scales, weight, scales, bias, dtype
    first, *others = (int8_product(launcher, *arguments, tiling) for tiling in TILINGS)
    assert error(first, rounding.int8_product(*arguments)) < torch.finfo(dtype).eps / 10
    assert all(torch.equal(first, other) for other in others)
