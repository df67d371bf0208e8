from torch import nn

from support import toys
from warmstart.model.families import repeated_blocks


def test_finds_the_outermost_repeated_blocks():
    stages = nn.ModuleList([toys.Stack(), toys.Stack()])
    uneven = nn.ModuleList([toys.Stack(depth=3), toys.Attending()])
    model = nn.ModuleDict({"stages": stages, "uneven": uneven})
    assert repeated_blocks(model) == [*stages, *uneven[0].blocks]


def test_last_block_with_a_layer_less_counts_but_a_longer_stage_is_divided():
    blocks = toys.Stack(depth=3).blocks
    blocks[2].down.bias = None
    assert repeated_blocks(blocks) == [*blocks]
    stages = nn.ModuleList([toys.Stack(), toys.Stack(), toys.Stack(depth=3)])
    assert repeated_blocks(stages) == [*stages[:2], *stages[2].blocks]


def test_single_layers_and_convolution_blocks_are_left_alone():
    def convolutions():
        return nn.Sequential(nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4))

    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4), convolutions(), convolutions()])
    assert repeated_blocks(model) == []
