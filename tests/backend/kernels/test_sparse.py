import math

import pytest
import torch

from support.comfyui.workflows import error
from warmstart.kernels import sparse_reference as reference
from warmstart.kernels.sparse_reference import BLOCK, Choice, Keys

pytest.importorskip("triton")
from warmstart.kernels import sparse

pytestmark = pytest.mark.usefixtures("loops")


def noise(heads, tokens, width, device, dtype, seed=0):
    """With gaps between its tokens, like a slice of a joint projection."""
    x = torch.randn(tokens, 2, heads, width, generator=torch.Generator().manual_seed(seed))
    return x.to(device, dtype)[:, 0].transpose(0, 1)


def shuffled(*shape, device):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).argsort().to(device)


def by_masks(q, order, keys, choice, scale):
    """The definition: dense attention to all keys and all means, with one of the two hidden."""
    (heads, tokens, width), sharing = q.shape, len(q) // len(keys.k)
    k, v, k_means, v_means = (x[..., :width].repeat_interleave(sharing, 0).double() for x in keys)
    blocks, group = k.shape[1] // BLOCK, k.shape[1] // k_means.shape[1]
    seen = q.new_zeros(heads, blocks, blocks, dtype=torch.bool).scatter(2, choice.blocks, True)
    seen[:, : choice.dense] = seen[..., -1] = True
    seen = seen.repeat_interleave(BLOCK, 1).take_along_dim(order.argsort()[..., None], 1)
    exact = (q.double() @ k.mT * scale).masked_fill(~seen.repeat_interleave(BLOCK, 2), -math.inf)
    rough = q.double() @ k_means.mT * scale + math.log(group)
    rough = rough.masked_fill(seen.repeat_interleave(BLOCK // group, 2), -math.inf)
    shares = torch.cat([exact[..., :tokens], rough], 2).softmax(2)
    return shares @ torch.cat([v[:, :tokens], v_means], 1)


@pytest.mark.parametrize(("count", "width"), [(3, 128), (70, 48)])
def test_each_token_finds_its_centre(device, launcher, dtype, count, width):
    lengths = torch.linspace(1, 3, count)[:, None].to(device, dtype)
    centres = noise(2, count, width, device, dtype) * lengths
    wanted = shuffled(2, 150, device=device) % count
    x = centres.take_along_dim(wanted[..., None], 1) + noise(2, 150, width, device, dtype, 1) / 9
    assert sparse.nearest(launcher, x, centres).equal(wanted.short())
    assert reference.nearest(x, centres).equal(wanted.short())


@pytest.mark.parametrize(("tokens", "width", "group"), [(150, 48, 32), (256, 128, 128)])
def test_tokens_are_arranged_as_by_the_reference(device, launcher, dtype, tokens, width, group):
    x, order = noise(2, tokens, width, device, dtype), shuffled(2, tokens, device=device)
    copy, means = sparse.arrange(launcher, x, order, group, True)
    expected = reference.arrange(x, order, group, True)
    assert copy.equal(expected[0]) and error(means, expected[1]) < torch.finfo(dtype).eps
    assert copy[1, 7, :width].equal(x[1, order[1, 7]])


@pytest.mark.parametrize("on_hopper", [False, True])
@pytest.mark.parametrize(
    ("tokens", "width", "sharing", "dense"), [(512, 128, 1, 0), (390, 48, 2, 1)]
)
def test_blocks_are_attended_as_defined(
    device, launcher, dtype, on_hopper, tokens, width, sharing, dense
):
    if on_hopper and (device == "cpu" or torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("this form is for an H100")
    tokens += 72 * BLOCK * (device == "cuda")  # the means then take several tiles
    blocks, order = -(-tokens // BLOCK), shuffled(2, tokens, device=device)
    q = noise(2, tokens, width, device, dtype)
    given = (noise(2 // sharing, tokens, width, device, dtype, seed) for seed in (1, 2))
    (k, k_means), (v, v_means) = (reference.arrange(x, order[::sharing], 64, True) for x in given)
    choice = Choice(shuffled(2, blocks, blocks - 1, device=device)[..., : blocks // 2], dense)
    arguments = q, order, Keys(k, v, k_means, v_means), choice, 0.2
    ours, plain = q.new_full((2, tokens, 2, width), math.nan).transpose(1, 2)
    sparse.attend_blocks(launcher, *arguments, ours, on_hopper)
    reference.attend_blocks(*arguments, plain)
    expected = by_masks(*arguments)
    assert error(ours, expected) < torch.finfo(dtype).eps
    assert error(plain, expected) < torch.finfo(dtype).eps
