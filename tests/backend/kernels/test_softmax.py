import pytest
import torch
import torch.nn.functional as F

from support.comfyui.workflows import error
from warmstart.kernels import reference

pytest.importorskip("triton")
from warmstart.kernels.softmax import softmax


@pytest.mark.parametrize(("width", "keys"), [(16, 1), (48, 35), (8208, 8200)])
@pytest.mark.parametrize("offset", [0, -9000])
def test_kernel_and_reference_are_torchs_softmax(device, launcher, width, keys, offset):
    generator = torch.Generator().manual_seed(keys)
    scores = (torch.randn(3, width, generator=generator) * 30 + offset).to(device)
    scores[:, keys:] = 1e9  # padding may hold anything
    expected = F.pad((scores[:, :keys].double() * 0.1).softmax(1), (0, width - keys))
    arguments = scores, keys, 0.1, torch.float16
    for weights, totals in (softmax(launcher, *arguments), reference.softmax(*arguments)):
        assert weights.dtype == torch.float16 and (weights.amax(1) == 1).all()
        assert error(weights / totals, expected) < 4e-4
