import pytest
import torch
import torch.nn.functional as F

from support.comfyui.workflows import error
from support.launchers import on_gpu
from warmstart.kernels import reference

pytest.importorskip("triton")
from warmstart.kernels import group_norm as module
from warmstart.kernels.group_norm import add_with_moments, gather_moments, group_norm

ROUNDING = {torch.float32: 2e-6, torch.float16: 4e-4, torch.bfloat16: 4e-3}


def inputs(samples, rows, channels, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(rows * channels)
    shapes = [(samples, rows, channels), (channels,), (channels,), (channels,), (samples, channels)]
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def exact(x, groups, weight, bias, silu=False):
    result = F.group_norm(x.double().mT, groups, weight.double(), bias.double(), 1e-5).mT
    return F.silu(result) if silu else result


def test_reference_is_torchs_group_norm_of_the_shifted_input():
    x, weight, bias, per_channel, per_sample = inputs(2, 35, 320)
    result = reference.group_norm(
        x, 32, weight, bias, 1e-5, silu=True, channel_shift=per_channel, sample_shift=per_sample
    )
    shifted = x + per_channel + per_sample[:, None]
    assert error(result, exact(shifted, 32, weight, bias, silu=True)) < 2e-6


@pytest.fixture(params=["one launch", "three launches"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(module, "_SMALL_ROWS", 0 if request.param == "three launches" else 4096)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize(
    "shape", [(2, 35, 320, 32), (1, 1, 96, 4), (3, 130, 72, 3), (1, 64, 160, 2)]
)
@pytest.mark.parametrize("fused", [False, True])
def test_kernel_matches_reference(device, launcher, dtype, shape, fused):
    *size, groups = shape
    x, weight, bias, per_channel, per_sample = inputs(*size, dtype, device)
    extras = (
        {"silu": True, "channel_shift": per_channel, "sample_shift": per_sample} if fused else {}
    )
    result = group_norm(launcher, x, groups, weight, bias, 1e-5, **extras)
    assert result.dtype == dtype
    expected = reference.group_norm(x.double(), groups, weight, bias, 1e-5, **extras)
    assert error(result, expected) < ROUNDING[dtype]


@pytest.mark.usefixtures("either_way")
def test_large_mean_does_not_swamp_the_variance(device, launcher):
    x, weight, bias, *_ = inputs(1, 2100, 32, device=device)
    x += 3000
    assert error(group_norm(launcher, x, 2, weight, bias, 1e-5), exact(x, 2, weight, bias)) < 1e-3


@pytest.mark.parametrize("dtype", ROUNDING)
def test_sum_comes_with_the_moments_of_its_rounded_values(device, launcher, dtype):
    x, weight, bias, shift, _ = inputs(2, 100, 96, dtype, device)
    skip = x.flip(1) + 200
    total, moments = add_with_moments(launcher, x, skip, shift.float())
    assert error(total, x.double() + skip + shift) < ROUNDING[dtype] * 2
    expected = exact(total, 4, weight, bias)
    result = group_norm(launcher, total, 4, weight, bias, 1e-5, moments=moments, out=total)
    assert result.data_ptr() == total.data_ptr()
    assert error(result, expected) < max(ROUNDING[dtype], 1e-4)


@pytest.mark.parametrize("shape", [(3, 5, 7, 96), (2, 2, 2, 16)])
def test_mirrored_border_is_torchs_padding(device, launcher, shape):
    samples, rows, columns, channels = shape
    x, weight, bias, *_ = inputs(samples, rows * columns, channels, device=device)
    out = x.new_empty(samples, rows + 2, columns + 2, channels)
    group_norm(launcher, x, 4, weight, bias, 1e-5, out=out, mirrored=True)
    maps = exact(x, 4, weight, bias).reshape(shape).movedim(3, 1)
    assert error(out.movedim(3, 1), F.pad(maps, (1,) * 4, "reflect")) < 2e-6


def test_strip_is_normalised_with_the_moments_of_the_whole(device, launcher):
    x, weight, bias, *_ = inputs(1, 4400, 8, device=device)
    x += torch.linspace(0, 9, 4400, device=device)[:, None]
    moments = torch.cat([gather_moments(launcher, strip) for strip in x.split(3000, 1)], 1)
    assert moments.shape[1] > 128  # more than are merged at a time
    for given in (moments, reference.pooled(moments)):
        result = group_norm(launcher, x[:, :50], 2, weight, bias, 1e-5, moments=given)
        assert error(result, exact(x, 2, weight, bias)[:, :50]) < 1e-5


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    tile, weight, bias, shift, _ = inputs(1, 1000, 128, torch.bfloat16, "cuda")
    x = tile.repeat(1, 17000, 1)
    assert x.numel() > 2**31
    total, moments = add_with_moments(on_gpu(), x, x, shift.float())
    for given in (moments, None):
        result = group_norm(on_gpu(), total, 32, weight, bias, 1e-5, moments=given)
        expected = exact(total[:, :1000], 32, weight, bias)
        assert error(result[:, -1000:], expected) < ROUNDING[torch.bfloat16]


@pytest.mark.usefixtures("either_way")
def test_flat_input_gives_the_bias(device, launcher):
    x, weight, bias, *_ = inputs(1, 70, 64, torch.float16, device)
    result = group_norm(launcher, x.fill_(512), 4, weight, bias, 1e-5)
    assert torch.equal(result, bias.expand_as(x))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 128 * 128, 320), (2, 125 * 125, 960), (16, 64, 2560)])
def test_unet_sizes_on_the_gpu(shape):
    x, weight, bias, *_ = inputs(*shape, torch.float16, "cuda")
    result = group_norm(on_gpu(), x, 32, weight, bias, 1e-5, silu=True)
    assert error(result, exact(x, 32, weight, bias, silu=True)) < ROUNDING[torch.float16]


@pytest.mark.gpu
def test_new_size_compiles_no_kernel(tmp_path):
    launcher = on_gpu(tmp_path)
    binaries = []
    for samples, rows in [(2, 4096), (1, 1), (3, 777), (1, 16)]:
        x, weight, bias, *_ = inputs(samples, rows, 224, torch.float16, "cuda")
        result = group_norm(launcher, x, 1, weight, bias, 1e-5)
        assert error(result, exact(x, 1, weight, bias)) < ROUNDING[torch.float16]
        binaries.append(set(tmp_path.rglob("*.bin")))
    # The first two need the forms for a large map and for a small one.
    assert binaries[0] and all(later == binaries[1] for later in binaries[2:])
