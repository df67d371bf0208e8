import comfy.ldm.flux.math
import comfy.ldm.modules.attention as attention
import comfy.model_management
import pytest
import torch
from torch.testing import assert_close

from plugin.nodes import patches, stand_ins
from warmstart.callouts import Exchange


@pytest.mark.parametrize(
    ("x_shape", "matrix_shape"), [((2, 3, 5), (2, 1, 5)), ((2, 5, 3), (1, 5, 1))]
)
def test_rotation_is_comfyuis(x_shape, matrix_shape):
    q, k = torch.randn(2, *x_shape, 8).bfloat16()
    matrices = torch.randn(*matrix_shape, 4, 2, 2)
    rotate = stand_ins.decompositions()[torch.ops.comfy_kitchen.apply_rope.default]
    assert_close(rotate(q, k, matrices), comfy.ldm.flux.math.apply_rope(q, k, matrices))


def test_rotation_with_more_positions_than_tokens_is_left_to_comfyui():
    rotate = stand_ins.decompositions()[torch.ops.comfy_kitchen.apply_rope1.default]
    assert rotate(torch.randn(1, 2, 5, 8), torch.randn(1, 1, 9, 4, 2, 2)) is NotImplemented


@pytest.mark.parametrize("name", ["basic", "sub_quad", "split"])
def test_replaced_attention_computes_the_same(name):
    function, (q, k, v) = getattr(attention, f"attention_{name}"), torch.randn(3, 2, 9, 16)
    options = {"optimized_attention_override": stand_ins.exact_attention}
    assert_close(function(q, k, v, 2, transformer_options=options), function(q, k, v, 2))


def test_sage_attention_is_called_and_not_replaced(monkeypatch):
    monkeypatch.setattr(comfy.model_management.args, "use_sage_attention", True)
    exchange = Exchange()
    patches.block_arguments(torch.nn.Identity(), ((), {"transformer_options": {}}), exchange)
    assert list(exchange.callouts) == ["an attention override"]
