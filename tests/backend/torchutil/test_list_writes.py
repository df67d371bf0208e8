"""An optimiser's writes are seen, and it computes what it did before."""

import pytest
import torch

from warmstart.torchutil import list_writes
from warmstart.torchutil.writes import TensorWatch, Unwritten

OPTIMISERS = {
    "one by one": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    list_writes.reveal()
    return request.param


def test_only_the_written_list_loses_its_marks(device):
    with torch.inference_mode():
        written, read = torch.ones(4, device=device), torch.ones(4, device=device)
        watch, mark = TensorWatch(writes=[written]), Unwritten(read)
        torch._foreach_add_([written], [read], alpha=2)
        assert watch.changed() and mark.holds_for(read)
    assert written.tolist() == [3] * 4


def test_optimisers_agree_and_are_seen(device):
    results = []
    for settings in OPTIMISERS.values():
        weight = torch.arange(4.0, device=device, requires_grad=True)
        weight.square().sum().backward()
        watch = TensorWatch(writes=[weight])
        torch.optim.AdamW([weight], lr=0.5, **settings).step()
        assert watch.changed()
        results.append(weight.detach())
    torch.testing.assert_close(results[1:], results[:1] * 2)


def test_sparse_tensors_pass(device):
    sparse = torch.eye(2, device=device).to_sparse()
    torch._foreach_neg_([sparse])
    assert sparse.to_dense().tolist() == [[-1, 0], [0, -1]]
