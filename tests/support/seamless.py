"""Turns on seamless tiling in the ways that node packs do it."""

import torch.nn.functional as F
from torch import nn


def _convolutions(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]


def _by_axis(layer, x, weight, bias):
    x = F.pad(F.pad(x, layer.across, mode=layer.across_mode), layer.down, mode=layer.down_mode)
    return F.conv2d(x, weight, bias, layer.stride, (0, 0), layer.dilation, layer.groups)


def tile(model, axes):
    """`axes` is "x", "y", "xy" or "". None means both, by torch's own mode."""
    for layer in _convolutions(model):
        if axes is None:
            layer.padding_mode = "circular"
            continue
        tall, wide = layer.padding
        layer.across, layer.down = (wide, wide, 0, 0), (0, 0, tall, tall)
        layer.across_mode, layer.down_mode = ("circular" if a in axes else "constant" for a in "xy")
        layer._conv_forward = _by_axis.__get__(layer)


def untile(model):
    for layer in _convolutions(model):
        layer.padding_mode = "zeros"
        layer._conv_forward = nn.Conv2d._conv_forward.__get__(layer)
