import pytest
import torch

from plugin.nodes.host.code import ComfyCode
from warmstart.base.errors import Unsupported
from warmstart.ops.callouts import Exchange
from warmstart.torchutil.arguments import Call

BLOCK = torch.nn.Identity()


def arguments(**options):
    return (), {"transformer_options": {"prefetch_dynamic_vbars": True, **options}}


def block_arguments(given):
    return ComfyCode(None).block_arguments(BLOCK, given, Exchange())


def step_key(**options):
    return Call(ComfyCode(None).step_arguments(arguments(**options))).template


def test_values_that_change_each_step_stay_out_of_signatures():
    first = {"sigmas": torch.ones(1), "uuids": [1], "block_index": 0, "percent": 0.1}
    second = {"sigmas": torch.ones(2), "uuids": [2, 3], "block_index": 7, "percent": 0.2}
    calls = [Call(block_arguments(arguments(**o))) for o in (first, second)]
    assert calls[0].template == calls[1].template
    assert step_key(**first) == step_key(**second)


def test_traced_code_cannot_use_such_a_value():
    call = Call(block_arguments(arguments(percent=0.1)))
    _, kwargs = call.rebuild_sealed([], [], [])
    with pytest.raises(Unsupported, match="percent"):
        torch.ones(1).sum().item() * kwargs["transformer_options"]["percent"]


def test_rope_options_and_switches_are_in_a_graphs_key():
    assert step_key(rope_options={"scale_x": 1.0}) != step_key(rope_options={"scale_x": 2.0})
    assert step_key(switch=True) != step_key(switch=False)


@pytest.mark.parametrize(
    "options",
    [
        {"patches": {"output_block_patch": [print]}},
        {"patches_replace": {"dit": {("double_block", 0): print}}},
        {"optimized_attention_override": print},
    ],
)
def test_any_patch_turns_the_replay_off(options):
    with pytest.raises(Unsupported, match="patch"):
        step_key(**options)


def test_patch_of_an_unknown_kind_counts_as_touching_the_block():
    with pytest.raises(Unsupported, match="new_kind"):
        block_arguments(arguments(patches={"new_kind": [print]}))


def test_options_given_by_position_are_read_too():
    options = {"prefetch_dynamic_vbars": False, "patches": {"attn1_patch": [print]}}
    with pytest.raises(Unsupported, match="attn1_patch"):
        block_arguments(((torch.ones(1), options), {}))
