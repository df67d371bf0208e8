import pytest
import torch
import torch.nn.functional as F

from support.comfyui.workflows import error
from support.launchers import on_gpu
from warmstart.kernels import reference

pytest.importorskip("triton")
from warmstart.kernels.rms_norm import rms_norm


def inputs(rows, channels, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(channels)
    x, weight, shift = (torch.randn(n, channels, generator=generator) for n in (rows, 1, 1))
    return x.to(device, dtype), weight[0].to(device), shift[0].to(device)


def test_reference_is_torchs_rms_norm_of_the_shifted_input():
    x, weight, shift = inputs(9, 96)
    expected = F.silu(F.rms_norm(x + shift, [96], weight, eps=0))
    assert error(reference.rms_norm(x, weight, shift, silu=True), expected) < 2e-6


@pytest.mark.parametrize(
    ("dtype", "rounding"), [(torch.float32, 2e-6), (torch.float16, 4e-4), (torch.bfloat16, 8e-3)]
)
@pytest.mark.parametrize(
    ("rows", "channels", "silu"), [(35, 96, True), (1, 16, False), (3, 640, True)]
)
def test_kernel_matches_reference(device, launcher, dtype, rounding, rows, channels, silu):
    x, weight, shift = inputs(rows, channels, dtype, device)
    buffer = x.new_full((rows + 2, channels + 16), 7)
    out = buffer[1:-1, 16:]
    rms_norm(launcher, x, weight, shift, silu=silu, out=out)
    assert error(out, reference.rms_norm(x.double(), weight, shift, silu=silu)) < rounding
    assert (buffer[[0, -1]] == 7).all() and (buffer[:, :16] == 7).all()


@pytest.mark.parametrize("shape", [(3, 5, 7, 96), (2, 2, 2, 16)])
def test_mirrored_border_is_torchs_padding(device, launcher, shape):
    items, rows, columns, channels = shape
    x, weight, shift = inputs(items * rows * columns, channels, device=device)
    out = x.new_empty(items, rows + 2, columns + 2, channels)
    rms_norm(launcher, x, weight, shift, eps=0.5, out=out, mirrored=True)
    maps = F.rms_norm(x + shift, [channels], weight, eps=0.5).view(shape).movedim(3, 1)
    assert error(out.movedim(3, 1), F.pad(maps, (1,) * 4, "reflect")) < 2e-6


def test_zeros_stay_zeros_and_large_values_do_not_overflow(device, launcher):
    x, weight, shift = inputs(2, 96, torch.float16, device)
    x[0], x[1] = 0, 60000
    result = rms_norm(launcher, x, weight, shift * 0)
    assert not result[0].any() and error(result[1], weight) < 4e-4


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():

    tile, weight, shift = inputs(1000, 96, torch.bfloat16, "cuda")
    result = rms_norm(on_gpu(), tile.repeat(22400, 1), weight, shift)
    assert result.numel() > 2**31
    assert error(result[-1000:], reference.rms_norm(tile.double(), weight, shift)) < 4e-3
