"""Whatever part of a model fits, the rest is spread evenly over its blocks."""

from itertools import pairwise

import comfy.ops
import pytest
import torch
from comfy.ldm.flux.layers import DoubleStreamBlock, SingleStreamBlock
from comfy.ldm.modules.attention import BasicTransformerBlock
from torch import nn

from plugin.nodes.weights import layout

ON_META = {"device": "meta", "operations": comfy.ops.manual_cast}


class Range:
    base_addr = offset = 0

    def loaded_size(self):
        return 0


def spread(blocks):
    """The slots are first given out as ComfyUI does, the largest first."""
    vbar, layers = Range(), [[m for m in b.modules() if isinstance(m, nn.Linear)] for b in blocks]
    for op in sorted((op for ops in layers for op in ops), key=lambda op: -op.weight.numel()):
        op._v, op._v_signature = (vbar, vbar.offset, op.weight.numel()), b"filled"
        vbar.offset += op.weight.numel()
    layout.spread(nn.ModuleList(blocks), vbar, layers, torch.device("cpu"))
    return layers, vbar.offset


@pytest.fixture(scope="module")
def flux():
    blocks = [DoubleStreamBlock(3072, 24, 4.0, **ON_META) for _ in range(19)]
    return spread(blocks + [SingleStreamBlock(3072, 24, **ON_META) for _ in range(38)])


def test_slots_do_not_overlap_and_are_empty(flux):
    layers, size = flux
    slots = sorted(op._v[1:] for ops in layers for op in ops)
    assert all(sum(first) == second[0] for first, second in pairwise([(0, 0), *slots, (size, 0)]))
    assert not any(op._v_signature for ops in layers for op in ops)


@pytest.mark.parametrize("resident", [0.4, 0.6, 0.8, 0.9])
def test_each_third_of_flux_streams_a_third(flux, resident):
    layers, size = flux
    streamed = [sum(op._v[2] for op in ops if sum(op._v[1:]) > resident * size) for ops in layers]
    thirds = [sum(streamed[start : start + 19]) for start in (0, 19, 38)]
    assert max(thirds) < 1.15 * min(thirds)


def test_projections_of_an_attention_stay_side_by_side():
    blocks = [BasicTransformerBlock(1280, 20, 64, context_dim=2048, **ON_META) for _ in range(5)]
    spread(blocks)
    for block in blocks:
        slots = sorted(getattr(block.attn1, f"to_{name}")._v[1:] for name in "qkv")
        assert all(sum(first) == second[0] for first, second in pairwise(slots))
