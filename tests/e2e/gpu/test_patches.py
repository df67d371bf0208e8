from functools import partial

import pytest

from support.comfyui import scenarios
from support.comfyui.workflows import with_controlnet

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", scenarios.PATCHES)
def test_patch_can_be_added_changed_and_removed(compare, server, name):
    # Guidance of these kinds multiplies the rounding errors along with the signal.
    compare = partial(compare, tolerance=6e-2) if name in ("pag", "sag", "slg") else compare
    scenarios.add_change_and_remove(compare, server, scenarios.PATCHES[name], visible=3e-3)


@pytest.mark.parametrize("name", ["image_prompt", "override", "attention_inputs", "block_hook"])
def test_patched_step_is_replayed_by_ranges_of_blocks(compare, server, name):
    scenario = scenarios.PATCHES[name]
    first, again = (compare(**scenario.settings(v) | {"steps": 13}) for v in scenario.values)
    assert first.counted["block_replays"] > 0, str(server.status()["messages"])
    assert again.counted["block_replays"] == again.counted["compiled_calls"]


def test_controlnet_is_replayed_at_any_strength(compare, server):
    compare(edit=with_controlnet)
    counted = compare(edit=partial(with_controlnet, strength=0.31)).counted
    assert counted["replays"] == counted["compiled_calls"] == 2 * 5, str(server.status()["models"])
