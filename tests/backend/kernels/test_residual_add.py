import pytest
import torch

from support.comfyui.workflows import error
from warmstart.kernels import reference

pytest.importorskip("triton")
from warmstart.kernels.residual_add import residual_add


def inputs(shape, dtype, device):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(s, generator=generator).to(device, dtype) for s in (shape, shape, shape[2:])
    ]


def test_reference_is_the_sum():
    x, skip, bias = inputs((2, 5, 8), torch.float32, "cpu")
    assert torch.equal(reference.residual_add(x, skip, bias), x + bias + skip)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 35, 320), (1, 1, 8), (3, 64, 100)])
def test_kernel_matches_reference(device, launcher, dtype, shape):
    x, skip, bias = inputs(shape, dtype, device)
    result, expected = residual_add(launcher, x, skip, bias), reference.residual_add(x, skip, bias)
    if dtype == torch.bfloat16 and device == "cpu":  # the interpreter truncates to bf16
        assert error(result, expected) < 5e-3
    else:
        assert torch.equal(result, expected)


def test_misaligned_and_strided_inputs(device, launcher):
    x, skip, bias = inputs((2, 9, 64), torch.float16, device)
    residual_add(launcher, x, skip, bias)  # the aligned form must not be reused below
    odd = torch.cat([bias[:1], bias])[1:]
    strided = skip.mT.contiguous().mT
    expected = reference.residual_add(x, skip, bias)
    assert torch.equal(residual_add(launcher, x, strided, odd), expected)
