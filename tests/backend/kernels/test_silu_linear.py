import pytest
import torch

from support.comfyui.workflows import error
from warmstart.kernels import reference

pytest.importorskip("triton")
from warmstart.kernels.silu_linear import silu_linear


@pytest.mark.parametrize(("rows", "depth", "width"), [(2, 1280, 18), (1, 2100, 3)])
def test_kernel_matches_reference(device, launcher, dtype, rows, depth, width):
    generator, shapes = torch.Generator().manual_seed(0), [(rows, depth), (width, depth), (width,)]
    given = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    expected = reference.silu_linear(*(tensor.double() for tensor in given))
    assert error(silu_linear(launcher, *given), expected) < torch.finfo(dtype).eps / 2


def test_weights_may_be_wider_than_the_rows(device, launcher):
    generator, shapes = torch.Generator().manual_seed(0), [(2, 64), (8, 64), (8,)]
    x, weight, bias = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    x = x.half()
    expected = reference.silu_linear(x.double(), weight.double(), bias.double())
    for result in (silu_linear(launcher, x, weight, bias), reference.silu_linear(x, weight, bias)):
        assert result.dtype == x.dtype
        assert error(result, expected) < torch.finfo(x.dtype).eps
