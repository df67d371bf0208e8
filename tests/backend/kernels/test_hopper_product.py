"""Triton's interpreter does not run Gluon, so these need an H100 or H200."""

import pytest
import torch

from support import launchers
from support.comfyui.workflows import error
from warmstart import kernels
from warmstart.kernels.quantised import rounding
from warmstart.ops.int8 import tilings

pytestmark = pytest.mark.gpu
# One row; ragged in every direction; and several tiles for each multiprocessor.
SIZES = [(1, 272, 512), (1100, 144, 208), (4099, 2576, 656)]


@pytest.fixture(scope="module")
def own():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs a Hopper card")
    return kernels.launched_by(launchers.on_gpu())


def int8_layers(rows, width, depth, by_row, dtype):
    """The arguments of `gated_product`."""
    torch.manual_seed(0)
    x, *weights = (
        torch.randint(-127, 128, (count, depth), device="cuda").char()
        for count in (rows, width, width)
    )
    scales = [torch.rand((width, 1) if by_row else (), device="cuda") / 100 for _ in weights]
    biases = [torch.randn(width, device="cuda").to(dtype) for _ in weights if by_row]
    return x, torch.rand(rows, 1, device="cuda") / 100, weights, scales, biases, dtype


@pytest.mark.parametrize(("by_row", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
@pytest.mark.parametrize("size", SIZES)
def test_int8_layer_has_the_bits_of_the_other_tilings(own, size, by_row, dtype):
    x, x_scales, weights, scales, biases, _ = int8_layers(*size, by_row, dtype)
    layer = x, x_scales, weights[0], scales[0], biases[0] if biases else None, dtype
    first, *_, resident = tilings((9, 0), few_rows=False)
    assert resident.resident
    assert torch.equal(own.int8_product(*layer, resident), own.int8_product(*layer, first))


@pytest.mark.parametrize(("by_row", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
@pytest.mark.parametrize("size", SIZES)
def test_int8_swiglu_matches_reference(own, size, by_row, dtype):
    *given, _ = int8_layers(*size, by_row, dtype)
    expected = rounding.gated_product(*given, torch.float32)
    assert error(own.gated_product(*given, dtype), expected) < torch.finfo(dtype).eps / 2
