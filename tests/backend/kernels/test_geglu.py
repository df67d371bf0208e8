import pytest
import torch
import torch.nn.functional as F

from support.comfyui.workflows import error
from warmstart.kernels import reference

pytest.importorskip("triton")
from warmstart.kernels.geglu import geglu

pytestmark = pytest.mark.usefixtures("loops")


@pytest.fixture(autouse=True)
def hopper(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it is only used on compute capability 9.0")


@pytest.mark.parametrize("shape", [(2, 70, 80, 144), (1, 1, 16, 16), (1, 1030, 1024, 48)])
def test_kernel_matches_reference(device, launcher, dtype, shape):
    *rows, depth, width = shape
    generator = torch.Generator().manual_seed(depth)
    sizes = [(*rows, depth), (2 * width, depth), (2 * width,)]
    x, weight, bias = (torch.randn(s, generator=generator).to(device, dtype) for s in sizes)
    weight /= depth**0.5
    expected = reference.geglu(x.double(), weight.double(), bias.double())
    assert error(geglu(launcher, x, weight, bias), expected) < torch.finfo(dtype).eps / 2


def test_gate_is_the_exact_gelu_at_every_size_of_input(device, launcher):
    gates = torch.cat([torch.linspace(-9, 9, 252), torch.tensor([-6e4, -300, 300, 6e4])])
    bias = torch.cat([torch.ones(256), gates]).to(device, torch.float16)
    result = geglu(launcher, bias.new_zeros(1, 16), bias.new_zeros(512, 16), bias)
    torch.testing.assert_close(result[0].float(), F.gelu(bias[256:].float()), rtol=6e-4, atol=1e-6)
