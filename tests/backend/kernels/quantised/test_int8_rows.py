import pytest
import torch

from support.comfyui.workflows import error
from warmstart.kernels.quantised import rounding
from warmstart.kernels.quantised.rounding import Rows, RowStep

pytest.importorskip("triton")
from warmstart.kernels.quantised.int8_rows import int8_rows


def rows_for(step, width, device, dtype):
    generator = torch.Generator().manual_seed(0)
    x, gain, shift = (
        torch.randn(shape, generator=generator).to(device)
        for shape in [(2, 3, 2 * width + 256), (2, width), (2, width)]
    )
    before, x, factor = (x + 0.5).to(dtype).split([256, width, width], -1)
    if step in (RowStep.LAYER_NORM, RowStep.RMS_NORM):
        return Rows(x, step, gain=gain, shift=shift, eps=1e-6)
    return Rows(x, step, factor if step is RowStep.SWIGLU else None, before)


def in_fp32(rows):
    return Rows(*(part.float() if torch.is_tensor(part) else part for part in rows))


@pytest.mark.parametrize("step", RowStep)
@pytest.mark.parametrize("group", [0, 4, 16, 64, 256])
def test_each_step_and_rotation_loses_only_the_rounding(device, launcher, dtype, step, group):
    rows = rows_for(step, 1280, device, dtype)
    values, scales = int8_rows(launcher, rows, group)
    expected, expected_scales = rounding.int8_rows(in_fp32(rows), group)
    torch.testing.assert_close(scales, expected_scales, rtol=1e-2, atol=0)
    assert (values.int() - expected.int()).abs().max() <= 2
    exact = rounding.rotated(in_fp32(rows).computed().flatten(0, 1), group)
    assert error(values * scales, exact) < 1.1 * error(expected * expected_scales, exact)


@pytest.mark.parametrize("width", [40, 12288, 20480])
def test_rows_of_any_width_and_size_keep_their_precision(device, launcher, dtype, width):
    sizes = torch.tensor([[0], [1e-2], [1], [1e4]])
    x = (torch.randn(4, width, generator=torch.Generator().manual_seed(0)) * sizes).to(
        device, dtype
    )
    group = 0 if width % 256 else 256
    values, scales = int8_rows(launcher, Rows(x), group)
    restored = rounding.rotated(values * scales, group)
    assert not restored[0].any() and all(error(restored[n], x[n]) < 0.012 for n in (1, 2, 3))


def test_rotation_is_the_kronecker_power_of_the_regular_hadamard_matrix():
    four = 1 - 2 * torch.eye(4).flip(0)
    expected = torch.kron(torch.kron(four, four), four) / 8
    assert torch.equal(rounding.rotated(torch.eye(64), 64), expected)
