"""Other nodes' patches keep their effect, and cost no more compiled code than they must."""

import pytest

from support.comfyui import scenarios
from support.comfyui.workflows import COMPILE, error, text_to_image, with_controlnet


@pytest.mark.parametrize("name", scenarios.PATCHES)
def test_patch_can_be_added_changed_and_removed(compare, cpu_server, name):
    scenarios.add_change_and_remove(compare, cpu_server, scenarios.PATCHES[name], visible=1e-3)


def test_controlnet_runs_compiled_for_as_long_as_it_applies(compare):
    def controlled(**settings):
        return compare(edit=lambda graph, inputs: with_controlnet(graph, inputs, **settings))

    alone = compare().counted["compiled_calls"]
    whole, nearly, half = controlled(strength=0.3), controlled(strength=0.31), controlled(end=0.4)
    assert (
        whole.counted["compiled_calls"] - alone == 2 * (half.counted["compiled_calls"] - alone) > 0
    )
    assert error(nearly.latent, whole.latent) > 1e-4
    assert nearly.counted["traces"] == half.counted["traces"] == 0


def test_controlnet_that_went_in_is_unchanged(cpu_server):
    before = cpu_server.run(text_to_image(edit=with_controlnet))
    cpu_server.run(text_to_image(nodes=[COMPILE], edit=with_controlnet))
    after = cpu_server.run(text_to_image(edit=with_controlnet))
    assert error(after.latent, before.latent) == 0 == after.counted["compiled_calls"]


def test_compiled_and_plain_copies_of_one_controlnet_can_be_mixed(cpu_server):
    def twice(compiled):
        def edit(graph, inputs):
            with_controlnet(graph, inputs)
            with_controlnet(graph, inputs, color=0xF02010)
            applying = graph[inputs["positive"][0]]["inputs"]
            for _ in range(compiled):
                net = graph.add("WarmstartCompileControlNet", control_net=applying["control_net"])
                applying["control_net"] = net

        return cpu_server.run(text_to_image(edit=edit))

    plain, once, doubly = twice(0), twice(1), twice(2)
    assert error(once.latent, plain.latent) < 1e-4 and error(doubly.latent, once.latent) == 0
    assert once.counted["compiled_calls"] == doubly.counted["compiled_calls"] == 6


@pytest.mark.parametrize("way", ["clone", "anew", "deep"])
def test_controlnet_keeps_its_speed_when_another_pack_converts_it(cpu_server, way):
    def edit(graph, inputs):
        with_controlnet(graph, inputs)
        applying = graph[inputs["positive"][0]]["inputs"]
        net = graph.add("WarmstartCompileControlNet", control_net=applying["control_net"])
        applying["control_net"] = graph.add("CopyControlNet", control_net=net, way=way)

    plain, ours = (cpu_server.run(text_to_image(edit=it)) for it in (with_controlnet, edit))
    assert error(ours.latent, plain.latent) < 1e-4
    assert (ours.counted["compiled_calls"], ours.counted["eager_calls"]) == (6, 0)


def test_base_and_refiner_are_both_compiled(cpu_server):
    def refined(nodes):
        def edit(graph, inputs):
            link = graph.add(
                "UNETLoader", unet_name="small_sd15_other.safetensors", weight_dtype="default"
            )
            for kind, settings in nodes:
                link = graph.add(kind, model=link, **settings)
            inputs.update(latent_image=graph.add("KSampler", **inputs), model=link, denoise=0.5)

        return cpu_server.run(text_to_image(nodes=nodes, edit=edit))

    ours = refined([COMPILE])
    assert error(ours.latent, refined([]).latent) < 1e-4
    assert (ours.counted["compiled_calls"], ours.counted["eager_calls"]) == (28, 0)
