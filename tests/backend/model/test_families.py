from torch import nn
from torch.testing import assert_close

from support import toys
from warmstart.model.families import Family, repeated_blocks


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


class Motion(nn.Module):
    """Another package's, around a listed block or with convolutions."""

    def __init__(self, *layers):
        super().__init__()
        self.norm, self.layers = nn.LayerNorm(toys.WIDTH), nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            is_spatial = isinstance(layer, nn.Conv2d)
            x = x + (layer(x[None])[0] if is_spatial else layer(self.norm(x)))
        return x


def test_added_blocks_are_compiled_in_a_family_with_named_regions_or_else_reported(quick_engine):
    model = toys.Stack()
    plain = [nn.Sequential(*toys.Block().children()) for _ in range(2)]
    model.blocks.extend([Motion(toys.Attending()), Motion(nn.Conv2d(2, 2, 3, padding=1)), *plain])
    model.blocks.append(Motion(nn.Linear(toys.WIDTH, toys.WIDTH))).requires_grad_(False)
    family = Family("toy", (toys.Block,), replayable=True)
    with toys.Session(quick_engine, model, family=family) as step:
        assert_close(step(toys.tokens()), model(toys.tokens()))
    assert (step.counted["compiled_calls"], step.counted["eager_calls"]) == (6, 1)
    assert step.report.uncompiled == {"other code added a Motion, which has convolutions": 1}
    assert (step.report.state, step.report.blocks) == ("partly compiled", 7)
