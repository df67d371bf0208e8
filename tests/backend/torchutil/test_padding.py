"""Which replacements of a convolution's padding are understood."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from support.seamless import tile
from warmstart.ops.channels_last import transposed
from warmstart.torchutil.padding import seamless

STEP = 0


@pytest.mark.parametrize("axes", [None, "x", "y", "xy", ""])
@pytest.mark.parametrize(
    "shape",
    [dict(padding=1), dict(padding=1, stride=2), dict(padding=(2, 1), dilation=2, groups=2)],
)
@torch.no_grad()
def test_stand_in_gives_the_layers_result_and_stays_channels_last(axes, shape):
    layer, x = nn.Conv2d(4, 6, 3, **shape), torch.randn(2, 5, 7, 4).movedim(3, 1)
    tile(layer, axes)
    way = seamless(layer)
    result = way(x, layer.weight, layer.bias)
    assert_close(result, layer(x))
    assert result.is_contiguous(memory_format=torch.channels_last)
    if shape == dict(padding=1):
        doubled = way.doubling(x, transposed(layer.weight), layer.bias)
        assert_close(doubled, layer(F.interpolate(x, scale_factor=2)))


class Node:
    mode = "circular"

    def wrap(self, layer, x, weight, bias):
        return torch.nn.functional.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), weight, bias)

    def by_own_setting(self, layer, x, weight, bias):
        return F.conv2d(F.pad(x, (1, 1, 1, 1), self.mode), weight, bias)


def through(method, layer):
    return lambda *arguments: method(layer, *arguments)


def by_global(layer, x, weight, bias):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), "constant" if STEP else "circular"), weight, bias)


def by_size(layer, x, weight, bias):
    mode = "constant" if x.shape[2] > 64 else "circular"
    return F.conv2d(F.pad(x, (1, 1, 1, 1), mode), weight, bias)


def by_list(modes):
    return lambda _, x, weight, bias: F.conv2d(F.pad(x, (1, 1, 1, 1), modes[0]), weight, bias)


def mirrors(layer, x, weight, bias):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), weight, bias)


def drops_bias(layer, x, weight, bias):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), weight)


def test_function_behind_a_closure_is_understood():
    layer = nn.Conv2d(2, 2, 3, padding=1)
    layer._conv_forward = through(Node().wrap, layer)
    assert (seamless(layer).rows, seamless(layer).columns) == (True, True)


@pytest.mark.parametrize(
    "function",
    [Node().by_own_setting, by_global, by_size, by_list(["circular"]), mirrors, drops_bias],
)
def test_function_that_could_do_anything_else_is_not(function):
    layer = nn.Conv2d(2, 2, 3, padding=1)
    layer._conv_forward = through(function, layer)
    assert seamless(layer) is None
