from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from support.comfyui.workflows import error
from warmstart import kernels
from warmstart.approximate.attention import sparse
from warmstart.ops.attention_backends import Attention

TOKENS = 2100


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def way(request, store):
    """A quarter of the blocks. Calling it gives its result and the exact one."""
    on_gpu = request.param == "gpu"
    device, dtype = ("cuda:0", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    on_hopper = on_gpu and torch.cuda.get_device_capability() == (9, 0)
    usual = sparse.SparseAttention(
        kernels.load(torch.device(device), store), 0.25, range(TOKENS), on_hopper
    )

    def attend(*tensors, scale=None, **changes):
        q, k, v = (x.to(device, dtype) for x in tensors)
        exact = F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)
        return replace(usual, **changes).run(Attention(q, k, v, scale=scale)), exact

    return attend


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_all_blocks_give_dense_attention_for_samples_shared_heads_and_turns(way, monkeypatch):
    monkeypatch.setattr(sparse, "_MOST_BYTES", 1)
    q, (k, v) = noise(2, 4, 700, 48), noise(2, 2, 2, 700, 48, seed=1)
    assert error(*way(q, k, v, scale=0.3, share=1.0, picture=range(700))) < 1e-2


def test_scattered_tokens_that_attend_to_each_other_are_found(way):
    """In their own order, every block would hold as much of each query's weight as any other."""
    kinds = torch.randint(8, (TOKENS,), generator=torch.Generator().manual_seed(0))
    topics = noise(1, 2, 8, 64)
    q, k = (topics[:, :, (kinds + n) % 8] + noise(1, 2, TOKENS, 64, seed=n) / 3 for n in (3, 8))
    v = topics[:, :, kinds] / 4 + noise(1, 2, TOKENS, 64, seed=2)
    ours, exact = way(q, k, v)
    assert 0 < error(ours, exact) < 0.1
    assert ours.equal(way(q, k, v)[0])


def test_a_token_that_attends_to_itself_still_does(way):
    k, v = noise(2, 1, 1, TOKENS, 64)
    assert error(*way(k * 4, k, v)) < 1e-2


@pytest.mark.parametrize(
    "picture", [range(130, TOKENS), range(70, TOKENS - 70), range(1900)], ids=str
)
def test_tokens_outside_the_picture_see_all_and_are_seen_by_all(way, picture):
    q, k, v = noise(3, 1, 2, TOKENS, 32)
    others = [n for n in range(TOKENS) if n not in picture]
    ours, exact = way(q, k, v, picture=picture)
    assert error(ours[:, :, others], exact[:, :, others]) < 1e-2 < 0.1 < error(ours, exact)
    # Now each query looks for one of those, which no mean could show.
    wanted = torch.tensor(others)[torch.arange(TOKENS) % len(others)]
    k[:, :, others] = F.normalize(k[:, :, others], dim=3) * 9
    assert error(*way(k[:, :, wanted] * 3, k, v, picture=picture)) < 1e-2


def test_values_that_are_not_finite_spoil_only_their_head(way):
    q, k, v = noise(3, 1, 2, TOKENS, 32)
    wanted = way(q, k, v)[0]
    k[0, 0, ::3], q[0, 0, 5] = torch.nan, torch.inf
    assert way(q, k, v)[0][0, 1].equal(wanted[0, 1])
