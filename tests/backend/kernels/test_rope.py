import pytest
import torch

from support.comfyui.workflows import error
from warmstart.kernels import reference

pytest.importorskip("triton")
from warmstart.kernels.rope import rope


@pytest.mark.parametrize("normed", [0, 1, 3], ids=["no norm", "each head", "all heads"])
@pytest.mark.parametrize(
    ("width", "shared"),
    [(16, (1, 7, 1, 8)), (24, (2, 7, 3, 12)), (128, (2, 1, 1, 64)), (128, (1, 7, 1, 48))],
    ids=["one sample's", "each head's own", "one token's", "three quarters rotated"],
)
@pytest.mark.parametrize("halves", [False, True])
def test_kernel_matches_reference(device, launcher, dtype, normed, width, shared, halves):
    generator = torch.Generator().manual_seed(width)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    parts = [noise(2, 3, 2, width).transpose(1, 2), noise(2, 5, 3, 3, width)[:, :, 1]]
    weights = [noise(normed * width) for _ in parts] if normed else []
    matrices = noise(*shared, 2, 2).float()
    exact = [[tensor.double() for tensor in tensors] for tensors in (parts, weights)]
    result = rope(launcher, parts, weights, 0.1, matrices, halves)
    assert error(result, reference.rope(*exact, 0.1, matrices, halves)) < torch.finfo(dtype).eps / 2
