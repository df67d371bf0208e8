import pytest
import torch

from support.comfyui.workflows import error
from warmstart.kernels import reference

pytest.importorskip("triton")
from warmstart.kernels.rope import rope, rope_in_place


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


@pytest.mark.parametrize(("heads", "width", "pairs"), [(1, 16, 8), (56, 128, 48), (30, 128, 64)])
@pytest.mark.parametrize("halves", [False, True])
def test_rotating_in_place_gives_the_same_bits_and_spares_the_rest(
    device, launcher, dtype, heads, width, pairs, halves
):
    generator = torch.Generator().manual_seed(heads)
    qkv, weight, matrices = (
        torch.randn(shape, generator=generator).to(device, dtype)
        for shape in ((2, 5, 3, heads, width), (width,), (1, 5, 1, pairs, 2, 2))
    )
    expected = qkv.clone()
    expected[:, :, 1] = rope(launcher, [qkv[:, :, 1]], [weight], 0.1, matrices, halves)
    rope_in_place(launcher, qkv[:, :, 1], [weight], 0.1, matrices, halves)
    assert torch.equal(qkv, expected)
