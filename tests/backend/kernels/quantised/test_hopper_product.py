"""Triton's interpreter does not run Gluon, so these need an H100 or H200."""

import pytest
import torch

from support import launchers
from warmstart import kernels
from warmstart.ops.int8 import tilings

pytestmark = pytest.mark.gpu
# One row; ragged in every direction; and several tiles for each multiprocessor.
SIZES = [(1, 272, 512), (1100, 144, 208), (4099, 2576, 656)]


@pytest.fixture(scope="module")
def own():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs a Hopper card")
    return kernels.launched_by(launchers.on_gpu())


@pytest.mark.parametrize(("by_row", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
@pytest.mark.parametrize(("rows", "width", "depth"), SIZES)
def test_it_has_the_bits_of_the_other_tilings(own, rows, width, depth, by_row, dtype):
    torch.manual_seed(0)
    x, weight = (torch.randint(-127, 128, (n, depth), device="cuda").char() for n in (rows, width))
    scales = torch.rand((width, 1) if by_row else (), device="cuda") / 100
    bias = torch.randn(width, device="cuda").to(dtype) if by_row else None
    layer = x, torch.rand(rows, 1, device="cuda") / 100, weight, scales, bias, dtype
    first, *_, resident = tilings((9, 0), few_rows=False)
    assert resident.resident
    assert torch.equal(own.int8_product(*layer, resident), own.int8_product(*layer, first))
