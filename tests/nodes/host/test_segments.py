"""MiniMax H3's own block gives the same result for joined segments as for its usual ones."""

import pickle
import weakref

import comfy.ops
import pytest
import torch
from comfy.ldm.minimax.model import DiTBlock

from plugin.nodes.host.segments import Segments

TOKENS, WIDTH = 12, 32


@pytest.fixture(scope="module")
def block():
    made = DiTBlock(WIDTH, 2, 16, 64, 8, 1e-5, 1e-5, operations=comfy.ops.disable_weight_init)
    generator = torch.Generator().manual_seed(0)
    for weight in made.requires_grad_(False).parameters():
        weight.normal_(std=0.3, generator=generator)
    return made


def arguments(segments, timesteps=2):
    return (torch.randn(TOKENS, WIDTH), torch.randn(timesteps, 8), segments, None), {}


def result(block, given):
    (x, *rest), kwargs = given
    return block(x.clone(), *rest, **kwargs)


@pytest.mark.parametrize(
    ("segments", "timesteps"),
    [
        ([(0, 3, 1), (3, 5, 2), (5, 12, 0)], 1),
        ([(0, 1, 1), (1, 1, 4), (1, 4, 3), (4, 6, 8), (6, 12, 0)], 3),
        ([(0, 8, 5), (8, 12, torch.tensor([3, 3, 0, 0]))], 2),
    ],
)
def test_any_segments_become_one_that_means_the_same(block, segments, timesteps):
    given = arguments(segments, timesteps)
    joined = Segments().joined(block, given)
    _, times, (only,), _ = joined[0]
    assert len(times) > 1 and only[2].shape == (TOKENS,)
    torch.testing.assert_close(result(block, joined), result(block, given))


@pytest.mark.parametrize(
    "segments",
    [
        [(0, 4, 0), (6, 12, 1)],
        [(0, 8, 0), (4, 12, 1)],
        [(0, 8, 0)],
        [(0, 12, 6)],
        [(0, 12, torch.tensor([1]))],
        [(0, 12, 0, "more")],
    ],
)
def test_segments_with_gaps_overlaps_or_other_rows_stay_as_they_are(block, segments):
    given = arguments(segments)
    assert Segments().joined(block, given) is given


def test_blocks_share_the_rows_until_a_patch_changes_a_segment(block):
    joiner, each = Segments(), torch.zeros(4, dtype=torch.long)
    given = arguments(segments := [(0, 8, 1), (8, 12, each)])

    def rows():
        return joiner.joined(block, given)[0][2][0][2]

    assert rows() is rows()
    segments[0] = (0, 8, 2)
    assert rows().tolist() == [2] * 8 + [0] * 4
    each += 3
    assert rows().tolist() == [2] * 8 + [3] * 4
    given, kept = None, weakref.ref(each)
    del segments, each
    assert kept() is None
    assert pickle.dumps(joiner) == pickle.dumps(Segments())
