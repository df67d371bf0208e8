import pytest
import torch

from support.comfyui.workflows import error
from warmstart.kernels import reference

pytest.importorskip("triton")
from warmstart.kernels.attend import attend


@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [(70, 77, 40), (1, 1, 64), (130, 128, 80), (9, 64, 160)],
)
def test_kernel_matches_reference(device, launcher, dtype, queries, keys, width):
    generator = torch.Generator().manual_seed(keys)
    q = torch.randn(2, 2, queries, width, generator=generator).to(device, dtype).transpose(1, 2)
    k, v = torch.randn(2, keys, 2, 2, width, generator=generator).to(device, dtype).unbind(2)
    expected = reference.attend(q.double(), k.double(), v.double(), 0.3)
    assert error(attend(launcher, q, k, v, 0.3), expected) < torch.finfo(dtype).eps


def test_scores_beyond_the_range_of_fp16_pick_their_key(device, launcher):
    k = (torch.eye(16).repeat(7, 1)[None, :, None] * 2000).to(device, torch.float16)
    assert error(attend(launcher, k[:, :16], k, k, 1.0), k[:, :16]) < 1e-3
